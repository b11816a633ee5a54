-- One row for each build of a template. `record` is all of it as JSON.
CREATE TABLE templates (
    id TEXT PRIMARY KEY,
    owner TEXT,
    name TEXT NOT NULL,
    created_at BIGINT NOT NULL,
    snapshot_id TEXT REFERENCES snapshots (id) ON DELETE CASCADE,
    record TEXT NOT NULL
);
CREATE INDEX templates_name ON templates (name);
CREATE INDEX templates_snapshot ON templates (snapshot_id);
