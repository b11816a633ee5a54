-- For wrk: posts BODY, checks each reply, and prints the totals as JSON. DELAY_MS paces each connection.

wrk.method, wrk.body = "POST", os.getenv("BODY")
wrk.headers["Content-Type"] = "application/json"
wrong, in_gateway = 0, {}

local pause = tonumber(os.getenv("DELAY_MS"))
if pause > 0 then
  function delay() return math.random(0, 2 * pause) end
end

function response(status, headers, body)
  if status ~= 200 or #body < 4096 then wrong = wrong + 1 end
  local timing = headers["server-timing"]
  if timing then in_gateway[#in_gateway + 1] = tonumber(timing:match("gateway;dur=([%d.]+)")) end
end

local worker
function setup(thread) worker = thread end

function done(summary, latency)
  local errors, times = summary.errors, worker:get("in_gateway")
  table.sort(times)
  print(string.format(
    '{"replies": %d, "seconds": %f, "failed": %d, "p99_ms": %f, "gateway_p99_ms": %f}',
    summary.requests, summary.duration / 1e6,
    worker:get("wrong") + errors.connect + errors.read + errors.write + errors.timeout,
    latency:percentile(99) / 1000, times[math.ceil(#times * 0.99)] or 0))
end
