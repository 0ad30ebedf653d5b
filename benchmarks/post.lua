-- Posts the given files in turn: wrk ... --script post.lua URL -- CONTENT_TYPE FILE...

local requests, sent = {}, 0

function init(args)
  local headers = { ["Content-Type"] = args[1], ["Accept"] = "application/json" }
  for i = 2, #args do
    local file = assert(io.open(args[i], "rb"))
    requests[i - 1] = wrk.format("POST", nil, headers, file:read("*a"))
    file:close()
  end
end

function request()
  sent = sent + 1
  return requests[sent % #requests + 1]
end

function done(summary, latency)
  local errors = summary.errors
  print(string.format(
    '{"answers": %d, "failures": %d, "rate": %f, "p50_ms": %f}',
    summary.requests,
    errors.connect + errors.read + errors.write + errors.status + errors.timeout,
    summary.requests / summary.duration * 1e6,
    latency:percentile(50) / 1000
  ))
end
