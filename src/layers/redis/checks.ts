import * as Effect from "effect/Effect"
import type { Redis } from "ioredis"
import { describe } from "../../core/failure.js"
import { attempt, type Client } from "./backend.js"
import { denied } from "./scripts.js"

const isRefusal = (error: unknown): boolean => error instanceof Error && error.name === "ReplyError"

/** Fails unless the server is known to keep its keys. It asks INFO, because hosted servers often deny CONFIG. */
export const refuseEviction = (node: Redis): Effect.Effect<void, unknown> =>
  Effect.gen(function* () {
    const info = yield* attempt(() => node.info("memory")).pipe(Effect.catchIf(isRefusal, () => Effect.succeed("")))
    const policy = /^maxmemory_policy:(\S+)/m.exec(info)?.[1]
    if (policy === "noeviction" || /^maxmemory:0\s/m.test(info)) return
    yield* Effect.fail(
      policy === undefined
        ? `Redis's INFO does not give its eviction policy, or is denied, so it is unknown whether it may evict keys and let handlers run twice. Check with your provider that it never evicts, and then pass allowEviction: true`
        : `Redis has a memory limit and maxmemory-policy ${policy}, so it may evict keys and let handlers run twice. Set the policy to noeviction, or pass allowEviction: true`
    )
  })

/** Whether this is one node of a cluster whose other nodes hold some of the keys. Any other server refuses the command. */
export const hasOtherShards = (node: Redis): Effect.Effect<boolean> =>
  attempt(() => node.cluster("INFO")).pipe(
    Effect.match({ onFailure: () => false, onSuccess: (info) => Number(/^cluster_size:(\d+)/m.exec(info)?.[1]) > 1 })
  )

/** Fails unless the user may run every command that a guarded call needs, and names those that it may not. */
export const checkPrivileges = (client: Client): Effect.Effect<void, string> =>
  attempt(() => client.eval(denied.source, 1, "idempotency:start") as Promise<Array<string>>).pipe(
    Effect.zipLeft(attempt(() => client.evalsha(denied.sha, 1, "idempotency:start"))),
    Effect.mapError(describe),
    Effect.matchEffect({
      // Any other error, such as that of a cluster which is failing over, will pass.
      onFailure: (error) =>
        /^(NOPERM|ERR unknown command)/.test(error)
          ? Effect.fail(`The Redis user needs EVAL and EVALSHA on keys that start with "idempotency:" (${error})`)
          : Effect.void,
      onSuccess: (commands) => {
        const grant = `ACL SETUSER <user> +${commands.join(" +").toLowerCase()}`
        const advice = `The Redis user may not run ${commands.join(", ")}. Allow that with ${grant}`
        return commands.length === 0 ? Effect.void : Effect.fail(advice)
      }
    })
  )
