import { hash } from "node:crypto"

/** Lua source and the SHA-1 that Redis caches it under. */
export interface Script {
  readonly source: string
  readonly sha: string
}

const script = (source: string): Script => ({ source, sha: hash("sha1", source) })

const now = `
local time = redis.call('TIME')
local now = string.format('%010d%03d', time[1], time[2] / 1000)`

/**
 * A batch of operations. Each has a key and two arguments: its kind (c, p or r) joined to its lifetime, and the end of
 * its record, from the owner on. Replies: 1 accepted, 0 taken, or the record in the way, with its time left if a claim.
 *
 * It reads before it writes, and claims before it confirms: a server that is out of memory refuses a script's first
 * write only, so duplicates are still answered, new claims are refused, and finished work is still recorded.
 */
export const apply: Script = script(`${now}
local call, pcall, sub, find, byte = redis.call, redis.pcall, string.sub, string.find, string.byte
local claimed, processed = '1|c|' .. now .. '|', '1|p|' .. now .. '|'
local stored, changed, replies = call('MGET', unpack(KEYS)), {}, {}

local function owns(record, tail)
  local length = find(tail, '|', 1, true)
  return sub(record, 19, 18 + length) == sub(tail, 1, length) and sub(record, 1, 2) == '1|'
end

for i, key in ipairs(KEYS) do
  local kind = ARGV[2 * i - 1]
  if byte(kind) == 99 then
    local record, tail = changed[key] or stored[i], ARGV[2 * i]
    if not record then
      record = claimed .. tail
      local result = pcall('SET', key, record, 'NX', 'PX', sub(kind, 2))
      if not result then replies[i] = ''
      elseif not result.err then replies[i], changed[key] = 1, record
      elseif find(result.err, 'OOM', 1, true) then replies[i] = result
      else return result end
    elseif byte(record, 3) ~= 99 then replies[i] = #record > 18 and record or ''
    elseif owns(record, tail) then replies[i] = call('PEXPIRE', key, sub(kind, 2))
    else replies[i] = { record, call('PTTL', key), now } end
  end
end

for i, key in ipairs(KEYS) do
  if not replies[i] then
    local kind, tail, record = ARGV[2 * i - 1], ARGV[2 * i], changed[key]
    if record == nil then record = stored[i] end
    local mine = record and owns(record, tail)
    local myClaim = mine and byte(record, 3) == 99
    replies[i] = 1
    if kind == 'r' then
      if myClaim then call('DEL', key); changed[key] = false end
    elseif myClaim or not record then
      record = processed .. tail
      local set = kind == 'p' and { 'SET', key, record } or { 'SET', key, record, 'PX', sub(kind, 2) }
      if pcall(unpack(set)).err then call('DEL', key); call(unpack(set)) end
      changed[key] = record
    elseif not mine then replies[i] = 0 end
  end
end
return replies`)

/** For each key its record, its time left and the server's time. A key of another type reads as an empty record. */
export const read: Script = script(`${now}
local replies = redis.call('MGET', unpack(KEYS))
for i, key in ipairs(KEYS) do replies[i] = { replies[i] or '', redis.call('PTTL', key), now } end
return replies`)

export const forget: Script = script(`
local record = redis.call('MGET', KEYS[1])[1]
if record and ARGV[1] ~= 'force' and string.sub(record, 1, 4) == '1|c|' then return 'inFlight' end
return redis.call('DEL', KEYS[1]) == 1 and 'forgotten' or 'absent'`)
