-- Most sandboxes run once. A report adds their intervals up as they are, with nothing to cut or to count twice.
ALTER TABLE cost_intervals ADD COLUMN whole_life BIGINT NOT NULL DEFAULT 0;

UPDATE cost_intervals SET whole_life = 1
WHERE ended_at IS NOT NULL
  AND sandbox_id IN (SELECT sandbox_id FROM cost_intervals GROUP BY sandbox_id HAVING COUNT(*) = 1)
  AND sandbox_id IN (SELECT id FROM sandboxes WHERE check_at IS NULL);
