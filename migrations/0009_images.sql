-- The snapshot that a sandbox was started from, which tells when a snapshot was last used, and whether it still is.
ALTER TABLE sandboxes ADD COLUMN snapshot TEXT;
CREATE INDEX sandboxes_snapshot ON sandboxes (snapshot, created_at) WHERE snapshot IS NOT NULL;
CREATE INDEX sandboxes_live_snapshot ON sandboxes (snapshot) WHERE snapshot IS NOT NULL AND check_at IS NOT NULL;

-- The steps of builds. A row keeps its snapshot from expiring. A row without one is the claim of the build `holder`.
CREATE TABLE build_cache (
    key TEXT PRIMARY KEY,
    owner TEXT,
    holder TEXT NOT NULL,
    -- The build keeps this ahead of the time while it has the claim. Afterwards it is the step's last use.
    lease BIGINT NOT NULL,
    snapshot_id TEXT REFERENCES snapshots (id) ON DELETE CASCADE,
    added_bytes BIGINT NOT NULL DEFAULT 0,
    login TEXT
);
CREATE INDEX build_cache_snapshot ON build_cache (snapshot_id);

-- The snapshots that running builds use. They neither expire nor are evicted while the lease lasts.
CREATE TABLE build_holds (
    holder TEXT NOT NULL,
    snapshot_id TEXT NOT NULL,
    lease BIGINT NOT NULL,
    PRIMARY KEY (snapshot_id, holder)
);

-- The logs of builds that callers poll for, in batches of lines. They are erased after an hour.
CREATE TABLE build_logs (
    template_id TEXT NOT NULL,
    batch BIGINT NOT NULL,
    written_at BIGINT NOT NULL,
    lines TEXT NOT NULL,
    PRIMARY KEY (template_id, batch)
);
