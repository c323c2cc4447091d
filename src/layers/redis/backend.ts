import calculateSlot from "cluster-key-slot"
import type * as Effect from "effect/Effect"
import type { Cluster, Redis } from "ioredis"
import type { Backend, Operation, Reply, StoredRecord } from "../../storage/Backend.js"
import { failed } from "../../storage/failure.js"
import { Promised } from "../../storage/Promised.js"
import { type TimedRecord, toArguments, toReplies, toStored } from "./record.js"
import * as scripts from "./scripts.js"

export type Client = Redis | Cluster

const scanCount = 500

export const isCluster = (client: Client): client is Cluster => client.isCluster

/** The servers that hold keys, in a steady order. */
export const masters = (client: Client): ReadonlyArray<Redis> =>
  isCluster(client) ? client.nodes("master").sort((a, b) => address(a).localeCompare(address(b))) : [client]

const address = (node: Redis): string => `${node.options.host}:${node.options.port}`

const attempt = <A>(run: () => Promise<A>): Effect.Effect<A, unknown> => new Promised(run)

// Not ioredis's defineCommand, which would add methods to a client that the user owns.
const evaluate = <A>(client: Client, script: scripts.Script, keyCount: number, args: Array<string>): Promise<A> =>
  client.evalsha(script.sha, keyCount, ...args).catch((error: Error) => {
    if (!error.message.startsWith("NOSCRIPT")) throw error
    return client.eval(script.source, keyCount, ...args)
  }) as Promise<A>

const applyTogether = async (client: Client, operations: ReadonlyArray<Operation>): Promise<ReadonlyArray<Reply>> =>
  toReplies(operations, await evaluate(client, scripts.apply, operations.length, toArguments(operations)))

// A script's keys must share a slot, so a node's batch is one pipeline of single calls. Whatever that misses (a moved
// slot, a flushed script) is sent again alone, where ioredis follows redirections.
const applyOnNode = async (cluster: Cluster, operations: ReadonlyArray<Operation>): Promise<ReadonlyArray<Reply>> => {
  if (operations.length === 1) return applyTogether(cluster, operations)
  const pipeline = cluster.pipeline()
  for (const operation of operations) pipeline.evalsha(scripts.apply.sha, 1, ...toArguments([operation]))
  const results = await pipeline.exec().catch(() => null)
  return Promise.all(
    operations.map((operation, index) => {
      const result = results?.[index]
      if (result?.[0] === null) return toReplies([operation], result[1] as Array<unknown>)[0]!
      return applyTogether(cluster, [operation]).then((replies) => replies[0]!, failed)
    })
  )
}

export const makeBackend = (client: Client): Backend => {
  // ioredis adds it to a script's keys, but not to SCAN's pattern, and does not take it off SCAN's results.
  const keyPrefix = client.options.keyPrefix ?? ""

  const read = async (keys: Array<string>): Promise<Array<StoredRecord>> => {
    const groupSize = isCluster(client) ? 1 : scanCount
    const groups = Array.from({ length: Math.ceil(keys.length / groupSize) }, (_, i) =>
      keys.slice(i * groupSize, (i + 1) * groupSize)
    )
    const replies = await Promise.all(
      groups.map((group) => evaluate<Array<TimedRecord>>(client, scripts.read, group.length, group))
    )
    return replies.flat().flatMap((reply, index) => toStored(keys[index]!, reply) ?? [])
  }

  return {
    execute: (operations) =>
      attempt(() => (isCluster(client) ? applyOnNode(client, operations) : applyTogether(client, operations))),
    batching: {
      lane: isCluster(client) ? (key) => client.slots[calculateSlot(keyPrefix + key)]?.[0] ?? "" : undefined
    },
    inspect: (key) => attempt(async () => (await read([key]))[0]),
    list: ({ cursor = "0 0", prefix }) =>
      attempt(async () => {
        const [nodeIndex, position] = cursor.split(" ")
        const nodes = masters(client)
        const node = Number(nodeIndex)
        const pattern = `${(keyPrefix + prefix).replace(/[\\*?[\]]/g, "\\$&")}*`
        const [next, keys] = await nodes[node]!.scan(position!, "MATCH", pattern, "COUNT", scanCount)
        const records = await read(keys.map((key) => key.slice(keyPrefix.length)))
        if (next !== "0") return { records, cursor: `${node} ${next}` }
        return { records, cursor: node + 1 < nodes.length ? `${node + 1} 0` : undefined }
      }),
    forget: (key, force) => attempt(() => evaluate(client, scripts.forget, 1, [key, force ? "force" : ""]))
  }
}
