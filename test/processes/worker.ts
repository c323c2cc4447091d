// A worker process. Its parent opens a consumer in it, calls that consumer's commands, and closes it.
import { Cause, Effect, Exit, Scope } from "effect"
import { type Consumer, makeConsumer } from "./consumer.js"

let scope: Scope.CloseableScope
let consumer: Consumer

const perform = (command: string, args: Array<never>) =>
  Effect.gen(function* () {
    if (command === "close") return yield* Scope.close(scope, Exit.void)
    if (command !== "open") return yield* consumer.provide(Reflect.get(consumer.commands, command)(...args))
    scope = yield* Scope.make()
    consumer = yield* Scope.extend(makeConsumer(args[0]!, args[1]!, args[2]!), scope)
  })

process.on("message", async ({ args, call, command }: { call: number; command: string; args: Array<never> }) => {
  const exit = await Effect.runPromiseExit(perform(command, args))
  process.send!(Exit.isSuccess(exit) ? { call, value: exit.value } : { call, error: Cause.pretty(exit.cause) })
})
process.on("disconnect", () => process.exit())
process.send!("ready")
