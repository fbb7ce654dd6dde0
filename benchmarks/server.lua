-- For wrk, on one thread: posts the forms in a folder by turns, and compares each answer with its line of answers.jsonl.
local TOLERANCE = 1e-4
local FRACTION = "%-?%d+[.e][%de%-]+"
local forms, serial, sent = {}, {}, 0
wrong, largest_difference = 0, 0

-- An answer's text without its fractions, which includes its file's name, and those fractions.
local function parted(answer)
  local numbers = {}
  local text = answer:gsub(": (" .. FRACTION .. ")", function(number)
    numbers[#numbers + 1] = tonumber(number)
    return ""
  end)
  return text, numbers
end

function init(arguments)
  for line in io.lines(arguments[1] .. "/answers.jsonl") do
    local text, numbers = parted(line .. "\n")
    serial[text] = numbers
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
  local text, numbers = parted(body)
  local difference = 0
  for index, number in ipairs(serial[text] or {}) do
    difference = math.max(difference, math.abs(number - numbers[index]))
  end
  largest_difference = math.max(largest_difference, difference)
  if not serial[text] or difference > TOLERANCE then wrong = wrong + 1 end
end

local only_thread
function setup(thread) only_thread = thread end

function done(summary)
  local errors = summary.errors
  local lost = errors.connect + errors.read + errors.write + errors.timeout
  print(summary.requests, summary.duration, only_thread:get("wrong") + lost, only_thread:get("largest_difference"))
end
