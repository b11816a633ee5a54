// The same job as job.py, through ROCK's TypeScript SDK. Its last line of output is what it saw.

import assert from "node:assert";
import { fileURLToPath } from "node:url";

const [sdk, baseUrl, image, experimentId] = process.argv.slice(2);
const { Sandbox } = await import(sdk);

const sandbox = new Sandbox({ baseUrl, image, cpus: 0.5, memory: "512m", userId: "lab", experimentId });
await sandbox.start();
const alive = await sandbox.isAlive();

for (const name of ["primes.py", "test_primes.py"]) {
  const source = fileURLToPath(new URL(`project/${name}`, import.meta.url));
  const uploaded = await sandbox.uploadByPath(source, `/work/${name}`);
  assert(uploaded.success, uploaded.message);
}
await sandbox.write_file({ path: "/work/limit.txt", content: "100" });
const listing = await sandbox.execute({ command: ["ls", "/work"] });

const session = "job";
await sandbox.createSession({ session });
await sandbox.arun("cd /work", { session });
const tests = await sandbox.arun("python3 -m unittest", { session });
const nohup = await sandbox.arun("python3 primes.py $(cat limit.txt)", { session, mode: "nohup" });
const result = await sandbox.read_file({ path: "/work/result.txt" });

await sandbox.stop();
console.log(
  JSON.stringify({
    id: sandbox.getSandboxId(),
    alive: alive.isAlive,
    listing: [listing.exitCode, listing.stdout],
    tests: [tests.exitCode, tests.output],
    nohup: [nohup.exitCode, nohup.output],
    result: result.content,
  }),
);
