-- The `detailed` rows of `latency` move here once their day is over, many thousands to a row.
CREATE TABLE latency_packs (
    day_start BIGINT NOT NULL,
    texts TEXT NOT NULL,
    numbers BYTEA NOT NULL
);
CREATE INDEX latency_packs_day ON latency_packs (day_start);

-- The last millisecond that its sandbox's earlier intervals cover: on any backend, and on this one. With these a
-- report counts a sandbox once without grouping by it. `whole_life` stays only for replicas that are not yet replaced.
ALTER TABLE cost_intervals ADD COLUMN ran_before BIGINT;
ALTER TABLE cost_intervals ADD COLUMN ran_here_before BIGINT;

UPDATE cost_intervals SET ran_before = earlier.anywhere, ran_here_before = earlier.here
FROM (
    SELECT sandbox_id, started_at, closed_at,
           MAX(last_ms) OVER (PARTITION BY sandbox_id ORDER BY started_at, closed_at
                              ROWS BETWEEN UNBOUNDED PRECEDING AND 1 PRECEDING) AS anywhere,
           MAX(last_ms) OVER (PARTITION BY sandbox_id, backend ORDER BY started_at, closed_at
                              ROWS BETWEEN UNBOUNDED PRECEDING AND 1 PRECEDING) AS here
    FROM (SELECT *, CASE WHEN ended_at > started_at THEN ended_at - 1 ELSE started_at END AS last_ms
          FROM cost_intervals WHERE whole_life = 0) AS several
) AS earlier
WHERE earlier.anywhere IS NOT NULL AND earlier.sandbox_id = cost_intervals.sandbox_id
  AND earlier.started_at = cost_intervals.started_at AND earlier.closed_at = cost_intervals.closed_at;
