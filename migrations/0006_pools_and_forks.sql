-- When a start last asked for each size of a pool that names none.
CREATE TABLE pool_demand (
    fingerprint TEXT PRIMARY KEY,
    asked_at BIGINT NOT NULL
);

-- Set for a fork's snapshot, which counts as deleted from then on even if its gateway has died.
ALTER TABLE snapshots ADD COLUMN expires_at BIGINT;
