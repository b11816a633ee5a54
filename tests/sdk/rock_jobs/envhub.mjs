// Takes one record through every call of the TypeScript SDK's EnvHub client.

import assert from "node:assert/strict";

const [sdk, baseUrl, envName] = process.argv.slice(2);
const { EnvHubClient } = await import(sdk);
const hub = new EnvHubClient({ baseUrl });

const registered = await hub.register({ envName, image: "python:3.11", owner: envName, tags: ["swe"] });
assert.equal(registered.image, "python:3.11");
assert.deepEqual(await hub.getEnv(envName), registered);
assert.deepEqual(await hub.listEnvs({ owner: envName, tags: ["swe"] }), [registered]);
assert.equal(await hub.deleteEnv(envName), true);
assert.equal(await hub.deleteEnv(envName), false);
await assert.rejects(hub.getEnv(envName), /404/);
assert.equal((await hub.healthCheck()).status, "ok");
