-- For wrk, on one thread: posts the forms in a folder by turns, and counts the answers that are no line of answers.jsonl.
-- Each answer has its file's name, so none can pass for another's.
local forms, serial, sent = {}, {}, 0
wrong = 0

function init(arguments)
  for line in io.lines(arguments[1] .. "/answers.jsonl") do
    serial[line .. "\n"] = true
    local file = assert(io.open(arguments[1] .. "/" .. #forms, "rb"))
    forms[#forms + 1] = wrk.format("POST", nil, { ["Content-Type"] = arguments[2] }, file:read("*a"))
    file:close()
  end
end

function request()
  sent = sent + 1
  return forms[sent % #forms + 1]
end

function response(status, headers, body)
  if not serial[body] then wrong = wrong + 1 end
end

local only_thread
function setup(thread) only_thread = thread end

function done(summary)
  local errors = summary.errors
  local lost = errors.connect + errors.read + errors.write + errors.timeout
  print(summary.requests, summary.duration, only_thread:get("wrong") + lost)
end
