import { hash } from "node:crypto"
import { maxReplyBytes } from "../../core/Backend.js"

/** Lua source and the SHA-1 that Redis caches it under. */
export interface Script {
  readonly source: string
  readonly sha: string
}

const script = (source: string): Script => ({ source, sha: hash("sha1", source) })

const serverTime = `
local now
local function clock()
  if not now then
    local time = redis.call('TIME')
    now = string.format('%010d%03d', time[1], time[2] / 1000)
  end
  return now
end`

/**
 * A batch of operations, claims first. Arguments and replies are packed into single strings, with NUL between items,
 * because each separate one costs the client more than the script spends on it.
 *
 * ARGV[1] counts the claims. ARGV[2] has, for each key, a lifetime (empty: for ever; "-": a release) and the end of its
 * record, from the owner on. Replies: "1" accepted, "0" taken, ">" postponed, a processed record, or "+" for the next element of the
 * result, where large or odd records go, and claims with their time left.
 *
 * It reads before it writes, and claims before it confirms: a server that is out of memory refuses a script's first
 * write only, so duplicates are still answered, new claims are refused, and finished work is still recorded.
 */
export const apply: Script = script(`${serverTime}
local call, pcall, sub, find, byte = redis.call, redis.pcall, string.sub, string.find, string.byte
local keys, claims, packed = KEYS, tonumber(ARGV[1]), ARGV[2]
local changed, replies, result = {}, {}, { '' }
local lifetimes, tails, position, unpacked = {}, {}, 1, 0

-- Records are read 32 at a time, so that reading stops soon after the reply is full.
local stored, readUpTo, room = call('MGET', unpack(keys, 1, math.min(32, #keys))), 32, ${maxReplyBytes}
local function readFrom(i)
  readUpTo = math.min(i + 31, #keys)
  local records = call('MGET', unpack(keys, i, readUpTo))
  for j = i, readUpTo do stored[j] = records[j - i + 1] end
end

-- On demand: a duplicate needs neither.
local function arguments(i)
  while unpacked < i do
    local middle = find(packed, '\\0', position, true)
    local last = find(packed, '\\0', middle + 1, true)
    unpacked = unpacked + 1
    lifetimes[unpacked], tails[unpacked], position = sub(packed, position, middle - 1), sub(packed, middle + 1, last - 1), last + 1
  end
  return lifetimes[i], tails[i]
end

local function owns(record, tail)
  local length = find(tail, '|', 1, true)
  return sub(record, 19, 18 + length) == sub(tail, 1, length) and byte(record) == 49
end

local function aside(value)
  result[#result + 1] = value
  return '+'
end

for i = 1, claims do
  if i > readUpTo and room >= 0 then readFrom(i) end
  local key = keys[i]
  local record = stored[i] or changed[key]
  if room < 0 then replies[i] = '>'
  elseif not record then
    local ttl, tail = arguments(i)
    record = '1|c|' .. (now or clock()) .. '|' .. tail
    local set = pcall('SET', key, record, 'NX', 'PX', ttl)
    if not set then replies[i] = aside('')
    elseif not set.err then replies[i], changed[key] = '1', record
    elseif find(set.err, 'OOM', 1, true) then replies[i] = aside(set)
    else return set end
  elseif byte(record, 3) ~= 99 then
    room = room - #record
    replies[i] = #record > 18 and #record < 2048 and not find(record, '\\0', 1, true) and record or aside(record)
  else
    local ttl, tail = arguments(i)
    if owns(record, tail) then call('PEXPIRE', key, ttl); replies[i] = '1'
    else replies[i] = aside({ record, call('PTTL', key), clock() }) end
  end
end

-- Out of memory, a DEL opens the way. Only for that error: a record must not be deleted and then not rewritten.
local function write(key, ...)
  local refusal = pcall(...).err
  if refusal and find(refusal, 'OOM', 1, true) then call('DEL', key) end
  if refusal then call(...) end
end

local forever, count = {}, 0
for i = claims + 1, #keys do
  if i > readUpTo then readFrom(i) end
  local key, lifetime, tail = keys[i], arguments(i)
  local record = changed[key]
  if record == nil then record = stored[i] end
  local mine = record and owns(record, tail)
  local myClaim = mine and byte(record, 3) == 99
  replies[i] = '1'
  if lifetime == '-' then
    if myClaim then call('DEL', key); changed[key] = false end
  elseif myClaim or not record then
    record = '1|p|' .. (now or clock()) .. '|' .. tail
    changed[key] = record
    if lifetime ~= '' then write(key, 'SET', key, record, 'PX', lifetime)
    else forever[count + 1], forever[count + 2], count = key, record, count + 2 end
  elseif not mine then replies[i] = '0' end
end
if count > 0 then write(forever[1], 'MSET', unpack(forever)) end

result[1] = table.concat(replies, '\\0')
return result`)

/** For each key its record, its time left and the server's time. A key of another type reads as an empty record. */
export const read: Script = script(`${serverTime}
local replies = redis.call('MGET', unpack(KEYS))
for i, key in ipairs(KEYS) do replies[i] = { replies[i] or '', redis.call('PTTL', key), clock() } end
return replies`)

export const forget: Script = script(`
local record = redis.call('MGET', KEYS[1])[1]
if record and ARGV[1] ~= 'force' and string.sub(record, 1, 4) == '1|c|' then return 'inFlight' end
return redis.call('DEL', KEYS[1]) == 1 and 'forgotten' or 'absent'`)

/** The commands of the scripts above that the user may not run. Each is given arguments with which it writes nothing. */
export const denied: Script = script(`
local key, denied = KEYS[1], {}
local commands = {
  { 'TIME' }, { 'MGET', key }, { 'PTTL', key }, { 'PEXPIRE', key, 1 }, { 'DEL', key }, { 'SET', key, '', 'XX' },
  { 'MSET', key, '', key }
}
for _, command in ipairs(commands) do
  local reply = redis.pcall(unpack(command))
  local refusal = type(reply) == 'table' and reply.err or ''
  if refusal:find('NOPERM') or refusal:find('ACL') or refusal:find("can't run") or refusal:find("can't access") then
    denied[#denied + 1] = command[1]
  end
end
return denied`)
