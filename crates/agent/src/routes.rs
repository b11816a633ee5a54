//! Routes each call to its handler, and passes the handler the parts of the agent that it needs.

use futures::{
    FutureExt, StreamExt,
    future::{BoxFuture, ok},
};
use http::{Request, Response};
use hyper::body::Incoming;
use sandgate_link::{
    Payload, Refusal, RefusalKind,
    calls::*,
    wire::{self, OutgoingBody, WireError},
};

use crate::{
    agent::Agent, background, buffers, clock::Clock, execute, files, folders, layers, port,
    sandbox, session, statistics, step, users,
};

const MESSAGE_LIMIT: usize = 256 << 20;

/// These calls do not count as use of the sandbox, so they leave the idle clock running.
const PASSIVE_CALLS: [&str; 5] =
    [Hello::PATH, Status::PATH, CollectBusyTime::PATH, GetStatistics::PATH, SaveVariables::PATH];

type ReplyFuture = BoxFuture<'static, Result<OutgoingBody, Refusal>>;

fn route(agent: &'static Agent, path: &str, body: Incoming) -> ReplyFuture {
    let Agent { files, launcher, dedup, processes, sessions, watchers, .. } = agent;
    let Agent { clock, environment, limits, workspace, .. } = *agent;
    let (request, disk) = (IncomingCall { clock, body }, &limits.disk);
    match path {
        Hello::PATH => request.plain(|_: Hello| {
            ok(HelloReply { version: wire::VERSION, boot_id: agent.boot_id.clone() })
        }),
        Configure::PATH => request.plain(|call| sandbox::configure(environment, disk, clock, call)),
        SaveVariables::PATH => request.plain(|_: SaveVariables| ok(environment.save_again())),
        Status::PATH => request.plain(|call| sandbox::status(clock, call)),
        CollectBusyTime::PATH => request.plain(|_: CollectBusyTime| ok(clock.collect_busy_time())),
        FindAccount::PATH => request.plain(|call| users::find(workspace, call)),
        Execute::PATH => request.plain(|call| execute::execute(launcher, dedup, call)),
        OpenSession::PATH => request.plain(|call| session::open(sessions, launcher, call)),
        RunInSession::PATH => request.plain(|call| session::run(sessions, launcher, dedup, call)),
        CloseSession::PATH => request.plain(|call| session::close(sessions, call)),
        AwaitJob::PATH => request.plain(session::await_job),
        ReadFile::PATH => request.streamed(|call, upload| files::read(files, call, upload)),
        WriteFile::PATH => request.streamed(|call, upload| files::write(files, call, upload)),
        Step::PATH => request
            .plain(|call| step::step(step::Context { files, launcher, dedup, sessions }, call)),
        StartProcess::PATH => {
            request.plain(|call| background::start(processes, launcher, dedup, call))
        }
        WaitProcess::PATH => request.plain(|call| background::wait(processes, call)),
        ListProcesses::PATH => request.plain(|call| background::list(processes, call)),
        ReadOutput::PATH => {
            request.streamed(|call, upload| background::read_output(processes, call, upload))
        }
        WriteInput::PATH => request.plain(|call| background::write_input(processes, dedup, call)),
        ResizeTerminal::PATH => request.plain(|call| background::resize(processes, call)),
        SignalProcess::PATH => request.plain(|call| background::signal(processes, dedup, call)),
        Stat::PATH => request.plain(|call| folders::stat(workspace, call)),
        ListFolder::PATH => request.plain(|call| folders::list(workspace, call)),
        MakeFolder::PATH => request.plain(|call| folders::make(workspace, call)),
        Move::PATH => request.plain(|call| folders::rename(workspace, dedup, call)),
        Remove::PATH => request.plain(|call| folders::remove(workspace, call)),
        PackFolder::PATH => request.streamed(|call, upload| folders::pack(workspace, call, upload)),
        UnpackFolder::PATH => {
            request.streamed(|call, upload| folders::unpack(workspace, disk, call, upload))
        }
        PackChanges::PATH => request.streamed(|call, upload| {
            layers::pack_changes(workspace, &agent.state_dir, &agent.boot, call, upload)
        }),
        PackSources::PATH => request.streamed(layers::pack_sources),
        CopyIn::PATH => request.streamed(|call, upload| layers::copy_in(disk, call, upload)),
        Watch::PATH => request.plain(|call| folders::watch(watchers, workspace, call)),
        ReadChanges::PATH => request.plain(|call| folders::read_changes(watchers, call)),
        Unwatch::PATH => request.plain(|call| folders::unwatch(watchers, call)),
        ConnectPort::PATH => request.streamed(port::connect),
        GetStatistics::PATH => request.plain(|call| statistics::measure(disk, call)),
        _ => {
            let refusal = Refusal::invalid(format!("this sandbox's agent is too old for {path}"));
            std::future::ready(Err(refusal)).boxed()
        }
    }
}

/// Answers the requests of all links.
#[derive(Clone, Copy)]
pub(crate) struct Router(pub &'static Agent);

/// A handler is dropped if its caller hangs up, so work that must continue needs its own task.
pub(crate) async fn answer(
    Router(agent): Router,
    request: Request<Incoming>,
) -> Response<OutgoingBody> {
    let (head, body) = request.into_parts();
    let path = head.uri.path();
    let _busy = (!PASSIVE_CALLS.contains(&path)).then(|| agent.clock.busy());
    agent.limits.disk.recount_if_over_limit().await;
    let answer = route(agent, path, body).await;
    // A command makes this check itself, before its outcome is stored.
    if answer.is_err() || ![Execute::PATH, RunInSession::PATH].contains(&path) {
        agent.limits.exit_on_machine_oom();
    }
    answer.map(Response::new).unwrap_or_else(|refusal| {
        let mut response = Response::new(wire::encode(&truncate_message(refusal), None));
        *response.status_mut() = wire::REFUSED;
        response
    })
}

/// Cuts the middle out of a long message. Messages may quote the caller's text, which can have any
/// length.
fn truncate_message(mut refusal: Refusal) -> Refusal {
    const BYTES_PER_END: usize = 2048;
    let message = &mut refusal.message;
    if message.len() > 3 * BYTES_PER_END {
        let cut = message.floor_char_boundary(BYTES_PER_END)
            ..message.ceil_char_boundary(message.len() - BYTES_PER_END);
        message.replace_range(cut, "...");
    }
    refusal
}

struct IncomingCall {
    clock: &'static Clock,
    body: Incoming,
}

impl IncomingCall {
    fn plain<C, F>(self, handler: impl FnOnce(C) -> F + Send + 'static) -> ReplyFuture
    where
        C: Call + 'static,
        F: Future<Output = Result<C::Reply, Refusal>> + Send,
    {
        Box::pin(async move {
            let (call, _) = wire::decode(self.body, MESSAGE_LIMIT).await.map_err(decode_error)?;
            let reply = wire::encode(&handler(call).await?, None);
            Ok(reply.guarded(|length| buffers::COMMANDS.take(length)))
        })
    }

    /// Handles a call with a payload in either or both directions. The sandbox counts as busy until
    /// the reply's payload ends.
    fn streamed<C, F>(self, handler: impl FnOnce(C, Payload) -> F + Send + 'static) -> ReplyFuture
    where
        C: Call + 'static,
        F: Future<Output = Result<(C::Reply, Option<Payload>), Refusal>> + Send,
    {
        Box::pin(async move {
            let (call, upload) =
                wire::decode(self.body, MESSAGE_LIMIT).await.map_err(decode_error)?;
            let (reply, download) = handler(call, upload).await?;
            let busy = self.clock.busy();
            let download = download.map(|payload| payload.inspect(move |_| busy.hold()).boxed());
            Ok(wire::encode(&reply, download))
        })
    }
}

fn decode_error(error: WireError) -> Refusal {
    let kind = match error {
        WireError::TooLong { .. } => RefusalKind::LimitReached,
        WireError::Interrupted(_) | WireError::Malformed(_) => RefusalKind::Internal,
    };
    Refusal::new(kind, error.to_string())
}
