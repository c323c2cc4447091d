import type * as Effect from "effect/Effect"
import type { Cluster, Redis } from "ioredis"
import { masterOf } from "../../compat/ioredis.js"
import { Promised } from "../../compat/Promised.js"
import { type Backend, maxReplyBytes, type Operation, Reply, type StoredRecord } from "../../core/Backend.js"
import { failed } from "../../core/failure.js"
import { type TimedRecord, toArguments, toReplies, toStored } from "./record.js"
import * as scripts from "./scripts.js"

export type Client = Redis | Cluster

const scanCount = 500

export const isCluster = (client: Client): client is Cluster => client.isCluster

/** The servers that hold keys, in a steady order. */
export const masters = (client: Client): ReadonlyArray<Redis> =>
  isCluster(client) ? client.nodes("master").sort((a, b) => address(a).localeCompare(address(b))) : [client]

const address = (node: Redis): string => `${node.options.host}:${node.options.port}`

/** Runs a promise of ioredis's, and fails with its error as it is. */
export const attempt = <A>(run: () => Promise<A>): Effect.Effect<A, unknown> => new Promised(run)

// Not ioredis's defineCommand, which would add methods to a client that the user owns.
const evaluate = <A>(client: Client, script: scripts.Script, keyCount: number, args: Array<string>): Promise<A> =>
  client.evalsha(script.sha, keyCount, ...args).catch((error: Error) => {
    if (!error.message.startsWith("NOSCRIPT")) throw error
    return client.eval(script.source, keyCount, ...args)
  }) as Promise<A>

const applyTogether = async (client: Client, operations: ReadonlyArray<Operation>): Promise<ReadonlyArray<Reply>> =>
  toReplies(operations, await evaluate(client, scripts.apply, operations.length, toArguments(operations)))

// A pipeline cannot stop when its reply is full, so its claims go a few at a time, as the script reads them.
const claimsPerPipeline = 32

// A script's keys must share a slot, so a node's batch is a pipeline of single calls. Whatever that misses (a moved
// slot, a flushed script) is sent again alone, where ioredis follows redirections.
const applyApart = async (client: Client, operations: ReadonlyArray<Operation>): Promise<ReadonlyArray<Reply>> => {
  if (operations.length === 1) return applyTogether(client, operations)
  const pipeline = client.pipeline()
  for (const operation of operations) pipeline.evalsha(scripts.apply.sha, 1, ...toArguments([operation]))
  const results = await pipeline.exec().catch(() => null)
  return Promise.all(
    operations.map((operation, index) => {
      const result = results?.[index]
      if (result?.[0] === null) return toReplies([operation], result[1] as Array<unknown>)[0]!
      return applyTogether(client, [operation]).then((replies) => replies[0]!, failed)
    })
  )
}

const applyInPipelines = async (client: Client, operations: ReadonlyArray<Operation>): Promise<Array<Reply>> => {
  const replies: Array<Reply> = []
  let room = maxReplyBytes
  // Confirms and releases come first in a batch, and their replies are small.
  let end = operations.findLastIndex((operation) => operation._tag !== "Claim") + 1
  while (replies.length < operations.length && room > 0) {
    for (const reply of await applyApart(client, operations.slice(replies.length, (end += claimsPerPipeline)))) {
      if (reply._tag === "Processed") room -= reply.outcome.length
      replies.push(reply)
    }
  }
  return operations.map((_, index) => replies[index] ?? Reply.postponed)
}

/** Where a listing goes on: a node, SCAN's cursor there (none once it has ended), and keys that are yet to be read. */
type Cursor = readonly [node: number, position: string | null, unread: Array<string>]

export const makeBackend = (client: Client): Backend => {
  // ioredis adds it to a script's keys, but not to SCAN's pattern, and does not take it off SCAN's results.
  const keyPrefix = client.options.keyPrefix ?? ""

  // A cluster can also hide behind one endpoint, and shows itself by refusing a script before any of it has run.
  let enforcesSlots = isCluster(client)
  const inAnySlots = <A>(together: () => Promise<A>, apart: () => Promise<A>): Promise<A> =>
    enforcesSlots
      ? apart()
      : together().catch((error: Error) => {
          if (!error.message.includes("CROSSSLOT")) throw error
          enforcesSlots = true
          return apart()
        })

  const readTogether = async (keys: Array<string>): Promise<Array<StoredRecord>> => {
    const replies = keys.length === 0 ? [] : await evaluate<Array<TimedRecord>>(client, scripts.read, keys.length, keys)
    return replies.flatMap((reply, index) => toStored(keys[index]!, reply) ?? [])
  }

  const list: Backend["list"] = ({ cursor = '[0,"0",[]]', prefix }) =>
    attempt(async () => {
      const nodes = masters(client)
      let [node, position, keys] = JSON.parse(cursor) as Cursor
      if (keys.length === 0) {
        const pattern = `${(keyPrefix + prefix).replace(/[\\*?[\]]/g, "\\$&")}*`
        const [next, found] = await nodes[node]!.scan(position!, "MATCH", pattern, "COUNT", scanCount)
        position = next === "0" ? null : next
        keys = found.map((key) => key.slice(keyPrefix.length))
      }
      // A key of another type has no length.
      const lengths = await Promise.all(keys.map((key) => client.strlen(key).catch(() => 0)))
      let room = maxReplyBytes
      const page = keys.splice(0, lengths.findIndex((length) => (room -= length) < 0) + 1 || keys.length)
      const records = await inAnySlots(
        () => readTogether(page),
        async () => (await Promise.all(page.map((key) => readTogether([key])))).flat()
      )
      if (position === null && keys.length === 0) [node, position] = [node + 1, "0"]
      return { records, cursor: node < nodes.length ? JSON.stringify([node, position, keys]) : undefined }
    })

  return {
    keyPrefix,
    execute: (operations) =>
      attempt(() =>
        inAnySlots(
          () => applyTogether(client, operations),
          () => applyInPipelines(client, operations)
        )
      ),
    batching: { lane: isCluster(client) ? (key) => masterOf(client, keyPrefix + key) : undefined },
    inspect: (key) => attempt(async () => (await readTogether([key]))[0]),
    list,
    forget: (key, force) => attempt(() => evaluate(client, scripts.forget, 1, [key, force ? "force" : ""]))
  }
}
