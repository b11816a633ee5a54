-- A replica is working on the sandbox until then. `check_at` now only says when its next check is due.
ALTER TABLE sandboxes ADD COLUMN lease_until BIGINT;

-- Tells a current report about the machine from a stale one. Older replicas would drop it from the record.
ALTER TABLE sandboxes ADD COLUMN generation BIGINT NOT NULL DEFAULT 0;

-- 1 while the backend may hold a machine for the sandbox. The default is the safe answer for the rows
-- that older replicas write during a rolling upgrade.
ALTER TABLE sandboxes ADD COLUMN has_machine BIGINT NOT NULL DEFAULT 1;
UPDATE sandboxes SET has_machine = 0 WHERE check_at IS NULL;
DROP INDEX sandboxes_machine;
CREATE UNIQUE INDEX sandboxes_machine ON sandboxes (machine) WHERE has_machine = 1;

-- Each data folder that holds local sandboxes. Its gateways keep `alive_until` ahead of the time.
CREATE TABLE nodes (
    name TEXT PRIMARY KEY,
    seen_at BIGINT NOT NULL,
    alive_until BIGINT NOT NULL
);

-- Each database that this data has been opened in: the original, and then any copy. Gateways on it mark their
-- machines with `deployment`, and manage only the sandboxes and snapshots that were made from `owns_since` on.
CREATE TABLE databases (
    identity TEXT PRIMARY KEY,
    deployment TEXT NOT NULL,
    owns_since BIGINT NOT NULL
);

ALTER TABLE cost_intervals DROP COLUMN whole_life;
