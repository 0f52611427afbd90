-- The timing workload. It shares no code with train.lua.
local function queens(size, row, columns, rising, falling)
  if row > size then return 1 end
  local found = 0
  for column = 1, size do
    if not (columns[column] or rising[row + column] or falling[row - column]) then
      columns[column], rising[row + column], falling[row - column] = true, true, true
      found = found + queens(size, row + 1, columns, rising, falling)
      columns[column], rising[row + column], falling[row - column] = false, false, false
    end
  end
  return found
end
print("queens", queens(9, 1, {}, {}, {}))

local Tree = {}
Tree.__index = Tree
function Tree.grow(depth)
  return setmetatable(depth == 0 and {} or { left = Tree.grow(depth - 1), right = Tree.grow(depth - 1) }, Tree)
end
function Tree:size() return self.left and 1 + self.left:size() + self.right:size() or 1 end
local nodes = 0
for _ = 1, 70 do nodes = nodes + Tree.grow(11):size() end
print("trees", nodes)

local inside = 0
for row = -60, 60 do
  for column = -120, 40 do
    local x, y, steps = 0.0, 0.0, 0
    while steps < 60 and x * x + y * y < 4 do
      x, y, steps = x * x - y * y + column / 70, 2 * x * y + row / 55, steps + 1
    end
    inside = inside + steps // 60
  end
end
print("mandelbrot", inside)

local lines = {}
for i = 1, 25000 do lines[i] = ("%d,item%x,%s"):format(i * 7919 % 25013, i % 977, i % 2 == 0 and "even" or "odd") end
local records, by_name = {}, {}
for _, line in ipairs(lines) do
  local number, name, parity = line:match("^(%d+),(%w+),(%l+)$")
  records[#records + 1] = { number = tonumber(number), name = name:upper() .. parity:sub(1, 1) }
  by_name[name] = (by_name[name] or 0) + #parity
end
table.sort(records, function(a, b) return a.number < b.number end)
print("records", records[1].name, records[#records].name, by_name.item1f)

local function distance(a, b)
  local previous = {}
  for j = 0, #b do previous[j] = j end
  for i = 1, #a do
    local current = { [0] = i }
    for j = 1, #b do
      current[j] = math.min(previous[j] + 1, current[j - 1] + 1, previous[j - 1] + (a:byte(i) == b:byte(j) and 0 or 1))
    end
    previous = current
  end
  return previous[#b]
end
print("distance", distance(table.concat(lines, "", 1, 30), table.concat(lines, "", 101, 130)))
