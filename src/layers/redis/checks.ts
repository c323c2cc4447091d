import type { Redis } from "ioredis"
import { describe } from "../../core/failure.js"
import type { Client } from "./backend.js"
import * as scripts from "./scripts.js"

const acceptRisk = "pass allowEviction: true"

/** Rejects unless the server is known to keep its keys. It asks INFO, because hosted servers often deny CONFIG. */
export const refuseEviction = async (node: Redis): Promise<void> => {
  const info = await node.info("memory").catch((error: Error) => {
    if (error.name !== "ReplyError") throw error
    return ""
  })
  const policy = /^maxmemory_policy:(\S+)/m.exec(info)?.[1]
  if (policy === "noeviction" || /^maxmemory:0\s/m.test(info)) return
  throw new Error(
    policy === undefined
      ? `Redis's INFO does not give its eviction policy, or is denied, so it is unknown whether it may evict keys and let handlers run twice. Check with your provider that it never evicts, and then ${acceptRisk}`
      : `Redis has a memory limit and maxmemory-policy ${policy}, so it may evict keys and let handlers run twice. Set the policy to noeviction, or ${acceptRisk}`
  )
}

/** Whether this is one node of a cluster whose other nodes hold some of the keys. */
export const hasOtherShards = async (node: Redis): Promise<boolean> => {
  // A server that is no cluster refuses the command.
  const info = await node.cluster("INFO").catch(() => "")
  return Number(/^cluster_size:(\d+)/m.exec(info)?.[1]) > 1
}

/** Rejects unless the user may run every command that a guarded call needs, and names those that it may not. */
export const checkPrivileges = async (client: Client): Promise<void> => {
  const key = "idempotency:start"
  const denied = await client
    .eval(scripts.denied.source, 1, key)
    .then((commands) => client.evalsha(scripts.denied.sha, 1, key).then(() => commands as Array<string>))
    .catch((error: unknown) => {
      // Anything else, such as a cluster that is failing over, will pass.
      if (!/^(NOPERM|ERR unknown command)/.test(describe(error))) return []
      throw new Error(
        `The Redis user needs EVAL and EVALSHA on keys that start with "idempotency:" (${describe(error)})`
      )
    })
  if (denied.length === 0) return
  const grant = denied.map((command) => `+${command.toLowerCase()}`).join(" ")
  throw new Error(`The Redis user may not run ${denied.join(", ")}. Allow that with ACL SETUSER <user> ${grant}`)
}
