-- One connection a thread. Each logs when its answers arrive, and leaves after an answer once the
-- stop file exists, so that no request is abandoned in the server's queue.
local ffi = require("ffi")
ffi.cdef([[
  typedef struct { long seconds, nanoseconds; } timespec;
  int clock_gettime(int clock, timespec *now);
  int access(const char *path, int mode);
  int usleep(unsigned microseconds);
]])
local MONOTONIC, now, threads = 1, ffi.new("timespec"), 0
local log, stop

function setup(thread)
  thread:set("connection", threads)
  threads = threads + 1
end

function init(args)
  local folder = args[1]
  local body = io.open(folder .. "/body", "rb")
  wrk.method, wrk.body = "POST", body:read("*a")
  body:close() -- wrk has room for three descriptors a connection, and silently drops the rest
  log, stop = io.open(folder .. "/" .. connection, "a"), folder .. "/stop"
  log:setvbuf("line")
  -- Connections that open at the same instant all go to one worker of a multi-process server.
  ffi.C.usleep(10000)
end

function response(status)
  ffi.C.clock_gettime(MONOTONIC, now)
  log:write(string.format("%.6f %d\n", tonumber(now.seconds) + tonumber(now.nanoseconds) / 1e9, status))
  if ffi.C.access(stop, 0) == 0 then
    log:write("done\n")
    wrk.thread:stop()
  end
end
