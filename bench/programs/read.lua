-- For wrk: posts BODY, checks each reply, and prints the totals as JSON. DELAY_MS paces each connection.

local ffi = require("ffi")
ffi.cdef("typedef struct { long seconds, nanos; } timespec; int clock_gettime(int, timespec *);")
local MONOTONIC, time = 1, ffi.new("timespec")
local function now_ms()
  ffi.C.clock_gettime(MONOTONIC, time)
  return tonumber(time.seconds) * 1e3 + tonumber(time.nanos) / 1e6
end

wrk.method, wrk.body = "POST", os.getenv("BODY")
wrk.headers["Content-Type"] = "application/json"
wrong, added = 0, {}

local pause = tonumber(os.getenv("DELAY_MS"))
if pause > 0 then
  function delay() return math.random(0, 2 * pause) end

  -- The reply repeats the id, and so says when its request left.
  function request()
    wrk.headers["X-Request-Id"] = string.format("%.3f", now_ms())
    return wrk.format()
  end
end

function response(status, headers, body)
  if status ~= 200 or #body < 4096 then wrong = wrong + 1 end
  if pause > 0 then
    local in_sandbox = headers["server-timing"]:match("sandbox;dur=([%d.]+)")
    added[#added + 1] = now_ms() - headers["x-request-id"] - in_sandbox
  end
end

local worker
function setup(thread) worker = thread end

function done(summary, latency)
  local errors, times = summary.errors, worker:get("added")
  table.sort(times)
  print(string.format(
    '{"replies": %d, "seconds": %f, "failed": %d, "p99_ms": %f, "added_p99_ms": %f}',
    summary.requests, summary.duration / 1e6,
    worker:get("wrong") + errors.connect + errors.read + errors.write + errors.timeout,
    latency:percentile(99) / 1000, times[math.ceil(#times * 0.99)] or 0))
end
