-- Short enough to trace. No table has keys that hash by address, so every run takes the same path.
local function fib(n) return n < 2 and n or fib(n - 1) + fib(n - 2) end
local words, caught = {}, 0
for i = 1, 300 do
  words[#words + 1] = ("%x:%s"):format(i * 7919 % 1009, ("ab"):rep(i % 4))
  if not pcall(function() return i % 3 == 0 and error("third") or i // 2 end) then caught = caught + 1 end
end
table.sort(words)
local counter = coroutine.wrap(function() for i = 1, 50 do coroutine.yield(i * 0.5) end end)
local sum = 0
for _ = 1, 50 do sum = sum + counter() end
local vector = setmetatable({}, { __index = function(_, key) return #key end, __add = function() return 1 end })
print(fib(15), caught, sum, vector.four + (vector + vector), select(2, table.concat(words):gsub("%d+", "")))
