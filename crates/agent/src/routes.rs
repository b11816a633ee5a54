//! Which function answers which call.

use futures::{FutureExt, StreamExt, future::BoxFuture};
use http::{Request, Response};
use hyper::body::Incoming;
use sandgate_link::{
    Payload, Refusal, RefusalKind,
    calls::*,
    wire::{self, Outgoing, WireError},
};

use crate::{
    agent::{self, Agent},
    background, buffers, enrol, execute, files, folders, port, session, statistics, step,
};

const MESSAGE_LIMIT: usize = 256 << 20;

/// These calls do not count as use of the sandbox, so they leave the idle clock running.
const PASSIVE_CALLS: [&str; 5] =
    [Hello::PATH, Status::PATH, CollectBusyTime::PATH, Measure::PATH, SaveVariables::PATH];

type Answer = BoxFuture<'static, Result<Outgoing, Refusal>>;

fn route(path: &str, call: Arrival) -> Answer {
    match path {
        Hello::PATH => call.plain(agent::hello),
        Configure::PATH => call.plain(agent::configure),
        SaveVariables::PATH => call.plain(agent::save_variables),
        Status::PATH => call.plain(agent::status),
        CollectBusyTime::PATH => call.plain(agent::collect_busy_time),
        FindAccount::PATH => call.plain(enrol::find),
        Execute::PATH => call.plain(execute::execute),
        OpenSession::PATH => call.plain(session::open),
        RunInSession::PATH => call.plain(session::run),
        CloseSession::PATH => call.plain(session::close),
        AwaitJob::PATH => call.plain(session::await_job),
        ReadFile::PATH => call.streamed(files::read),
        WriteFile::PATH => call.streamed(files::write),
        Step::PATH => call.plain(step::step),
        StartProcess::PATH => call.plain(background::start),
        WaitProcess::PATH => call.plain(background::wait),
        ListProcesses::PATH => call.plain(background::list),
        ReadOutput::PATH => call.streamed(background::read_output),
        WriteInput::PATH => call.plain(background::write_input),
        ResizeTerminal::PATH => call.plain(background::resize),
        SignalProcess::PATH => call.plain(background::signal),
        Stat::PATH => call.plain(folders::stat),
        ListFolder::PATH => call.plain(folders::list),
        MakeFolder::PATH => call.plain(folders::make),
        Move::PATH => call.plain(folders::rename),
        Remove::PATH => call.plain(folders::remove),
        PackFolder::PATH => call.streamed(folders::pack),
        UnpackFolder::PATH => call.streamed(folders::unpack),
        Watch::PATH => call.plain(folders::watch),
        ReadChanges::PATH => call.plain(folders::read_changes),
        Unwatch::PATH => call.plain(folders::unwatch),
        ConnectPort::PATH => call.streamed(port::connect),
        Measure::PATH => call.plain(statistics::measure),
        _ => {
            let refusal = Refusal::invalid(format!("this sandbox's agent is too old for {path}"));
            std::future::ready(Err(refusal)).boxed()
        }
    }
}

/// A handler is dropped if its caller hangs up, so work that must go on needs a task of its own.
pub(crate) async fn answer(
    agent: &'static Agent,
    request: Request<Incoming>,
) -> Response<Outgoing> {
    let (head, body) = request.into_parts();
    let path = head.uri.path();
    let _busy = (!PASSIVE_CALLS.contains(&path)).then(|| agent.clock.busy());
    agent.limits.disk.recount_if_over_limit().await;
    let answer = route(path, Arrival { agent, body }).await;
    agent.limits.end_sandbox_if_a_process_was_lost();
    answer.map(Response::new).unwrap_or_else(|refusal| {
        let mut response = Response::new(wire::encode(&shortened(refusal), None));
        *response.status_mut() = wire::REFUSED;
        response
    })
}

/// A message may quote the caller's own text, which can be of any length.
fn shortened(mut refusal: Refusal) -> Refusal {
    const KEPT: usize = 2048;
    let message = &mut refusal.message;
    if message.len() > 3 * KEPT {
        let cut =
            message.floor_char_boundary(KEPT)..message.ceil_char_boundary(message.len() - KEPT);
        message.replace_range(cut, "...");
    }
    refusal
}

struct Arrival {
    agent: &'static Agent,
    body: Incoming,
}

impl Arrival {
    fn plain<C, F>(self, handler: impl FnOnce(&'static Agent, C) -> F + Send + 'static) -> Answer
    where
        C: Call + 'static,
        F: Future<Output = Result<C::Reply, Refusal>> + Send,
    {
        Box::pin(async move {
            let (call, _) = wire::decode(self.body, MESSAGE_LIMIT).await.map_err(unreadable)?;
            let reply = wire::encode(&handler(self.agent, call).await?, None);
            Ok(reply.guarded(|length| buffers::COMMANDS.take(length)))
        })
    }

    /// For a call with a payload in either direction or both. The sandbox is busy until the reply's ends.
    fn streamed<C, F>(
        self,
        handler: impl FnOnce(&'static Agent, C, Payload) -> F + Send + 'static,
    ) -> Answer
    where
        C: Call + 'static,
        F: Future<Output = Result<(C::Reply, Option<Payload>), Refusal>> + Send,
    {
        Box::pin(async move {
            let (call, upload) =
                wire::decode(self.body, MESSAGE_LIMIT).await.map_err(unreadable)?;
            let (reply, download) = handler(self.agent, call, upload).await?;
            let busy = self.agent.clock.busy();
            let download = download.map(|payload| payload.inspect(move |_| busy.hold()).boxed());
            Ok(wire::encode(&reply, download))
        })
    }
}

fn unreadable(error: WireError) -> Refusal {
    let kind = match error {
        WireError::TooLong { .. } => RefusalKind::LimitReached,
        WireError::Interrupted(_) | WireError::Malformed(_) => RefusalKind::Internal,
    };
    Refusal::new(kind, error.to_string())
}
