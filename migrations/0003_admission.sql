-- What caps, the queue, budgets and pools need.

-- Its one row is locked by each start that a cap or a budget applies to, so that they are admitted in turn.
CREATE TABLE gate (
    only_row BIGINT PRIMARY KEY
);
INSERT INTO gate VALUES (1);

-- The name of its machine on the backend. No two sandboxes that may have a machine share one.
ALTER TABLE sandboxes ADD COLUMN machine TEXT;
UPDATE sandboxes SET machine = id;
CREATE UNIQUE INDEX sandboxes_machine ON sandboxes (machine) WHERE check_at IS NOT NULL;

-- These repeat parts of the record. `waits_for` is backends' names, with commas between.
ALTER TABLE sandboxes ADD COLUMN pool TEXT;
ALTER TABLE sandboxes ADD COLUMN waits_for TEXT NOT NULL DEFAULT '';
ALTER TABLE sandboxes ADD COLUMN reserved_until BIGINT NOT NULL DEFAULT 0;

-- 1 while it takes up room on its backend, or waits for some.
ALTER TABLE sandboxes ADD COLUMN active BIGINT NOT NULL DEFAULT 0;
UPDATE sandboxes SET active = 1 WHERE state IN ('starting', 'running');
CREATE INDEX sandboxes_active ON sandboxes (pool) WHERE active = 1;

-- `settled_nanos` is what the intervals that closed before `settled_until` cost, within that moment's period.
CREATE TABLE budgets (
    name TEXT PRIMARY KEY,
    limit_nanos BIGINT NOT NULL,
    period TEXT NOT NULL,
    owner TEXT,
    user_name TEXT,
    experiment TEXT,
    settled_nanos BIGINT NOT NULL,
    settled_until BIGINT NOT NULL
);

-- When its end was recorded, which can be long after `ended_at`. The end of time while it is open.
ALTER TABLE cost_intervals ADD COLUMN closed_at BIGINT NOT NULL DEFAULT 9223372036854775807;
UPDATE cost_intervals SET closed_at = ended_at WHERE ended_at IS NOT NULL;
CREATE INDEX cost_intervals_closed ON cost_intervals (closed_at);
