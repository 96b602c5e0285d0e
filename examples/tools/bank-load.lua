-- wrk script: idempotent payments to 100,000 accounts. Prints one JSON line.
-- With OPEN=N in the environment, it pays into N accounts in turn instead, and then rests.
--   wrk -t1 -c64 -d10s -s bank-load.lua http://127.0.0.1:PORT [-- PATH_PATTERN]
function init(args)
    path = args[1] or "/accounts/%s/payments"
    math.randomseed(os.time())
    run, count = os.time() .. "-" .. math.random(1e9), 0
    open = tonumber(os.getenv("OPEN"))
end

function request()
    count = count + 1
    local headers = { ["Content-Type"] = "application/json", ["Idempotency-Key"] = run .. "-" .. count }
    local account = "customer-" .. (open and count or math.random(100000))
    if open and count > open + 100 then
        wrk.thread:stop()
    end
    return wrk.format("POST", path:format(account), headers, '{"amount":' .. math.random(-100, 95) .. "}")
end

function done(summary, latency)
    local e = summary.errors
    print(('{"bench":"bank","requests_per_s":%d,"p50_ms":%.3f,"p99_ms":%.3f,"max_ms":%.3f,"errors":%d}'):format(
        summary.requests / summary.duration * 1e6, latency:percentile(50) / 1000, latency:percentile(99) / 1000,
        latency.max / 1000, e.connect + e.read + e.write + e.status + e.timeout))
end
