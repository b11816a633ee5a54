-- One schema for Postgres and SQLite. Times are milliseconds since 1970, and money is nano-dollars.

CREATE TABLE deployment (
    only_row BIGINT PRIMARY KEY,
    id TEXT NOT NULL
);

CREATE TABLE api_keys (
    sha256 TEXT PRIMARY KEY,
    name TEXT NOT NULL,
    admin BIGINT NOT NULL,
    created_at BIGINT NOT NULL,
    revoked_at BIGINT
);
CREATE UNIQUE INDEX api_keys_name ON api_keys (name) WHERE revoked_at IS NULL;

-- `record` is the whole sandbox as JSON. The columns before `check_at` repeat what queries filter on.
CREATE TABLE sandboxes (
    id TEXT PRIMARY KEY,
    owner TEXT,
    user_name TEXT,
    experiment TEXT,
    namespace TEXT,
    image TEXT NOT NULL,
    created_at BIGINT NOT NULL,
    backend TEXT NOT NULL,
    node TEXT,
    state TEXT NOT NULL,
    end_reason TEXT,
    check_at BIGINT,
    record TEXT NOT NULL
);
CREATE INDEX sandboxes_created ON sandboxes (created_at, id);
CREATE INDEX sandboxes_state ON sandboxes (state, created_at);
CREATE INDEX sandboxes_due ON sandboxes (check_at) WHERE check_at IS NOT NULL;

CREATE TABLE labels (
    sandbox_id TEXT NOT NULL REFERENCES sandboxes (id),
    name TEXT NOT NULL,
    value TEXT NOT NULL,
    PRIMARY KEY (sandbox_id, name)
);

-- Each stretch of time that a sandbox ran, with its rate, so that a new price rewrites nothing, and with
-- whose it then was, so that reports need no join.
CREATE TABLE cost_intervals (
    sandbox_id TEXT NOT NULL REFERENCES sandboxes (id),
    started_at BIGINT NOT NULL,
    ended_at BIGINT,
    millicpus BIGINT NOT NULL,
    memory_bytes BIGINT NOT NULL,
    nanos_per_hour BIGINT NOT NULL,
    cost_nanos BIGINT,
    -- How much of it a call or a command was in flight.
    busy_ms BIGINT NOT NULL DEFAULT 0,
    backend TEXT NOT NULL,
    image TEXT NOT NULL,
    owner TEXT,
    user_name TEXT,
    experiment TEXT
);
CREATE UNIQUE INDEX cost_intervals_open ON cost_intervals (sandbox_id) WHERE ended_at IS NULL;
CREATE INDEX cost_intervals_sandbox ON cost_intervals (sandbox_id);

-- One row for each call. They expire; `latency` stays.
CREATE TABLE operations (
    at BIGINT NOT NULL,
    sandbox_id TEXT NOT NULL,
    backend TEXT NOT NULL,
    operation TEXT NOT NULL,
    outcome TEXT NOT NULL,
    duration_us BIGINT NOT NULL,
    bytes BIGINT NOT NULL
);
CREATE INDEX operations_at ON operations (at);
CREATE INDEX operations_sandbox ON operations (sandbox_id, at);

-- Histograms of the calls in one hour or day. `id` is a hash of the four columns after it. The level
-- `detailed` is by day too, and keeps images and labels apart.
CREATE TABLE latency (
    id TEXT PRIMARY KEY,
    level TEXT NOT NULL,
    period_start BIGINT NOT NULL,
    series TEXT NOT NULL,
    operation TEXT NOT NULL,
    owner TEXT,
    histogram TEXT NOT NULL
);
CREATE INDEX latency_period ON latency (level, period_start);

-- Lets a gateway send a batch of operations again when it did not hear whether the first one committed.
CREATE TABLE operation_batches (
    id TEXT PRIMARY KEY,
    at BIGINT NOT NULL
);

CREATE TABLE snapshots (
    id TEXT PRIMARY KEY,
    owner TEXT,
    created_at BIGINT NOT NULL,
    record TEXT NOT NULL,
    -- Its owner has deleted it, and its backend has not yet.
    deleted BIGINT NOT NULL DEFAULT 0
);
