import { it } from "vitest"
import type { Broker } from "./brokers.js"
import { encoded, onStage, until } from "./harness.js"

/** Last in its file, since it kills the shared server. */
export const survivesRestart = (broker: () => Broker, declare: () => Promise<string>) =>
  it("publishes and consumes again after the server is killed and restarted", ({ expect }) =>
    onStage(broker(), async ({ consume, publisher }) => {
      const queue = await declare()
      const [worker, publish] = [await consume(queue), await publisher()]
      const send = (id: string) =>
        until(`${id} is confirmed`, async () => (await publish(encoded(queue, id)).catch(() => []))[0] === "confirmed")
      await send("before")
      await worker.ran(1)
      await broker().server.restart()
      await send("after")
      await worker.ran(2)
      expect(worker.payloads()).toEqual(["before", "after"])
    }))
