// A relay that prints each id that it publishes. With "hang" it never confirms; with "refuse" it refuses each
// message once it has been sent SIGCONT.
import { Effect, Layer } from "effect"
import * as Outbox from "effect-idempotency/outbox"
import { once } from "node:events"
import { writeSync } from "node:fs"
import { refuse, startRelay, withOutbox } from "../../outbox/harness.js"

const [url, table, mode, options] = process.argv.slice(2)
// It ends with the test run, however that ends.
process.stdin.resume().on("end", () => process.exit())
const resumed = once(process, "SIGCONT")
const outcome = {
  confirm: Effect.sleep("2 millis"),
  hang: Effect.never,
  refuse: Effect.zipRight(
    Effect.promise(() => resumed),
    refuse()
  )
}[mode]

const publisher: Layer.Layer<Outbox.Publisher> = Outbox.layerPublisher(({ id }) => (writeSync(3, `${id}\n`), outcome))
await withOutbox(url, () => Effect.zipRight(startRelay(publisher, JSON.parse(options)), Effect.never), { table })
