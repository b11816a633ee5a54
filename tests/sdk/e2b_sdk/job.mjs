// A short job with E2B's JavaScript SDK. Takes the SDK's module, and prints what it saw as JSON.
const { Sandbox } = await import(process.argv[2]);
const run = process.argv[3];

const sandbox = await Sandbox.create({ metadata: { "the run": run }, envs: { LIMIT: "10" } });
await sandbox.files.write("job/sum.sh", "echo $((LIMIT * (LIMIT + 1) / 2))");
const sum = await sandbox.commands.run("sh sum.sh | tee result", { cwd: "job" });
const failure = await sandbox.commands.run("exit 3").catch((error) => error);

const cat = await sandbox.commands.run("cat", { background: true, stdin: true });
await sandbox.commands.sendStdin(cat.pid, "typed");
await sandbox.commands.closeStdin(cat.pid);

const again = await Sandbox.connect(sandbox.sandboxId);
const listed = await Sandbox.list({ query: { metadata: { "the run": run } } }).nextItems();
const seen = {
  sum: sum.stdout,
  failure: failure.exitCode,
  echoed: (await cat.wait()).stdout,
  files: (await again.files.list("job")).map((entry) => entry.name),
  read: await again.files.read("job/result"),
  downloaded: await (await fetch(await sandbox.downloadUrl("job/result"))).text(),
  listed: listed.map((info) => info.sandboxId === sandbox.sandboxId),
  killed: await Sandbox.kill(sandbox.sandboxId),
  running: await sandbox.isRunning(),
};
console.log(JSON.stringify(seen));
