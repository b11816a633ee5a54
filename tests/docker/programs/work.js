const { execSync } = require("node:child_process");
const { once } = require("node:events");
const fs = require("node:fs");
const http = require("node:http");
const os = require("node:os");
const { Worker } = require("node:worker_threads");

async function main() {
  console.log(execSync("echo child").toString().trim(), os.userInfo(), Object.keys(os.networkInterfaces()));

  const worker = new Worker('require("node:worker_threads").parentPort.postMessage("worker")', { eval: true });
  console.log(await once(worker, "message"));

  const watcher = fs.watch(".");
  fs.writeFileSync("watched", "");
  console.log(await once(watcher, "change"));
  watcher.close();

  const server = http.createServer((_, response) => response.end("served")).listen(80, "127.0.0.1");
  await once(server, "listening");
  console.log(await (await fetch("http://127.0.0.1")).text());
  process.exit();
}

main();
