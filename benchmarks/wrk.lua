-- Posts the file named after `--`, and ends wrk's output with one line of JSON.

function init(args)
  wrk.method = "POST"
  wrk.body = assert(io.open(args[1], "rb")):read("*a")
end

function done(summary, latency)
  local errors = summary.errors
  print(string.format(
    '{"replies": %d, "failed": %d, "socket_errors": %d, "duration_us": %d, "median_us": %d}',
    summary.requests, errors.status, errors.connect + errors.read + errors.write + errors.timeout,
    summary.duration, latency:percentile(50)))
end
