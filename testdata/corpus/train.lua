-- The training workload. It touches many parts of Lua; time.lua is the one to measure.
local seed = 7
local function random(limit)
  seed = (seed * 1103515245 + 12345) & 0x7fffffff
  return (seed >> 8) % limit + 1
end

local function fibonacci(n) return n < 2 and n or fibonacci(n - 1) + fibonacci(n - 2) end
print("calls", fibonacci(24))

local composite, primes = {}, 0
for i = 2, 100000 do
  if not composite[i] then
    primes = primes + 1
    for multiple = i * i, 100000, i do composite[multiple] = true end
  end
end
print("primes", primes)

local words, counts = {}, {}
for i = 1, 12000 do words[i] = string.char(96 + random(26)):rep(random(3)) .. random(50) end
local text = table.concat(words, " ")
for word in text:gmatch("%a+") do counts[word] = (counts[word] or 0) + 1 end
local keys = {}
for key in pairs(counts) do keys[#keys + 1] = key end
table.sort(keys, function(a, b) return counts[a] > counts[b] or counts[a] == counts[b] and a < b end)
table.sort(words)
print("words", keys[1], #keys, words[6000], select(2, text:gsub("(%a)(%d)", "%2%1")), text:find("zz4", 1, true))

local Vector = {}
Vector.__index = Vector
local function vector(x, y) return setmetatable({ x = x, y = y }, Vector) end
function Vector.__add(a, b) return vector(a.x + b.x, a.y + b.y) end
function Vector.__eq(a, b) return a.x == b.x and a.y == b.y end
function Vector:__tostring() return ("(%.3f, %.3f)"):format(self.x, self.y) end
function Vector:scaled(k) return vector(self.x * k, self.y / k) end
local sum = vector(0, 0)
for i = 1, 30000 do sum = sum + vector(math.sin(i), math.sqrt(i)):scaled(1.5) end
print("objects", tostring(sum), sum == vector(0, 0))

local squares = coroutine.wrap(function() for i = 1, 8000 do coroutine.yield(i * i, i // 3) end end)
local total = 0
for square, third in squares do total = total ~ square + third end
print("coroutines", total)

local caught, closed = 0, 0
for i = 1, 3000 do
  local ok, problem = pcall(function(...)
    local guard <close> = setmetatable({}, { __close = function() closed = closed + 1 end })
    if i % 3 == 0 then error({ code = select("#", ...) }) elseif i % 7 == 0 then return nil .. i end
  end, table.unpack(keys, 1, i % 5))
  if not ok then caught = caught + (type(problem) == "table" and problem.code or 1) end
end
print("errors", caught, closed, load("return +", "=chunk"))

local compiled = 0
for i = 1, 400 do
  local source = ("local t, n = {%d, k = 'v'}, 0; while n < 9 do n = n + t[1] %% 4 + 1; if n == 5 then goto out end end ::out:: return n"):format(i)
  compiled = compiled + load(string.dump(load(source)))()
end
print("compiler", compiled)

local weak = setmetatable({}, { __mode = "v" })
for i = 1, 500 do weak[i] = {} end
collectgarbage()
collectgarbage("generational")
local queue = {}
for i = 1, 20000 do
  table.insert(queue, { tostring(i) })
  if #queue > 50 then table.remove(queue, 1) end
end
print("collector", next(weak), queue[1][1])
print("libraries", utf8.len(utf8.char(228, 8364, 97)), ("%q %5s %x"):format("a\n", true, 255),
  math.tointeger(2 ^ 20), tonumber("0x1p4"), string.unpack("<i2z", string.pack("<i2z", -2, "end")))
