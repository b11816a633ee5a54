//! Background processes.

use std::time::Duration;

use bytes::Bytes;
use futures::{
    StreamExt,
    stream::{self, BoxStream},
};
use sandgate_link::{
    calls::{
        ListProcesses, OutputEvent, Process, ProcessSpec, ReadOutput, ResizeTerminal, Selector,
        SignalProcess, StartProcess, TerminalSize, WaitProcess, WriteInput,
    },
    records,
};

use super::handle::{Handle, Resend, Upload};
use crate::{Error, Result, retry::Tries};

impl Handle {
    /// See [`StartProcess`] for `await_reader`. A repeat with the same key gives the first process.
    pub async fn start_process(
        &self,
        spec: ProcessSpec,
        await_reader: bool,
        idempotency_key: Option<&str>,
    ) -> Result<Process> {
        let call = StartProcess { once: self.once(idempotency_key), spec, await_reader };
        self.call("start_process", call, Resend::WithId(|call| &mut call.once)).await
    }

    pub async fn wait_process(&self, process: Selector, wait: Duration) -> Result<Process> {
        self.call("wait_process", WaitProcess { process, wait }, Resend::Freely).await
    }

    pub async fn find_process(&self, process: Selector) -> Result<Option<Process>> {
        self.send_if_found(WaitProcess { process, wait: Duration::ZERO }).await
    }

    pub async fn list_processes(&self) -> Result<Vec<Process>> {
        self.call("list_processes", ListProcesses, Resend::Freely).await
    }

    /// The events go on from where they were when a link drops.
    pub async fn read_output(
        &self,
        call: ReadOutput,
    ) -> Result<(Process, BoxStream<'static, Result<OutputEvent>>)> {
        let (process, events) = self.open_output(call.clone()).await?;
        let from = Some(call.from.unwrap_or(process.written));
        let rest = ReadOutput { process: Selector::Id(process.id.clone()), from, ..call };
        let reader = OutputReader { sandbox: self.clone(), events, rest };
        let events = stream::try_unfold(Some(reader), async |reader| {
            let Some(mut reader) = reader else { return Ok(None) };
            Ok(reader.next().await?.map(|event| {
                let goes_on = matches!(event, OutputEvent::Data { .. });
                (event, goes_on.then_some(reader))
            }))
        });
        Ok((process, events.boxed()))
    }

    async fn open_output(&self, call: ReadOutput) -> Result<(Process, RawEvents)> {
        let opened = self.exchange("read_output", call, Resend::Freely, Upload::None).await;
        opened.map(|(process, payload)| (process, records::decode(payload).boxed()))
    }

    pub async fn write_input(
        &self,
        process: Selector,
        data: Bytes,
        close: bool,
        idempotency_key: Option<&str>,
    ) -> Result<()> {
        let call = WriteInput { once: self.once(idempotency_key), process, data, close };
        self.call("write_input", call, Resend::WithId(|call| &mut call.once)).await
    }

    pub async fn resize_terminal(&self, process: Selector, size: TerminalSize) -> Result<()> {
        self.call("resize_terminal", ResizeTerminal { process, size }, Resend::Freely).await
    }

    /// Says whether the process was still running.
    pub async fn signal_process(&self, process: Selector, signal: i32) -> Result<bool> {
        let call = SignalProcess { once: self.once(None), process, signal };
        self.call("signal_process", call, Resend::WithId(|call| &mut call.once)).await
    }
}

type RawEvents = BoxStream<'static, std::io::Result<OutputEvent>>;

struct OutputReader {
    sandbox: Handle,
    events: RawEvents,
    /// Asks for what has not come yet.
    rest: ReadOutput,
}

impl OutputReader {
    async fn next(&mut self) -> Result<Option<OutputEvent>> {
        let mut cause = String::new();
        let mut tries = Tries::new();
        while tries.allow_another() {
            match self.events.next().await.transpose() {
                Ok(event) => {
                    if let Some(OutputEvent::Data { channel, offset, data }) = &event {
                        let from = self.rest.from.get_or_insert_default();
                        from[*channel] = offset.saturating_add(data.len() as u64);
                    }
                    return Ok(event);
                }
                Err(error) => cause = error.to_string(),
            }
            self.events = self.sandbox.open_output(self.rest.clone()).await?.1;
        }
        Err(Error::Unreachable(cause))
    }
}
