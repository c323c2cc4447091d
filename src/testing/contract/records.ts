import * as Arr from "effect/Array"
import type { StoredRecord } from "../../core/Backend.js"
import { brief, has, holds, hour, lapse, type Rules, same } from "./Probe.js"

const lasts = (record: StoredRecord | undefined, millis: number): void => {
  const lifetime = (record?.expiresAt ?? NaN) - (record?.since ?? NaN)
  holds(`expiresAt is ${millis} ms after since, not ${lifetime}`, Math.abs(lifetime - millis) < millis / 10)
}

/** Inspect, list and forget. */
export const recordRules: Rules = {
  *"inspect follows a key from absent to in flight to processed"(probe) {
    const { backend, key } = probe
    same("an unknown key's record", yield* backend.inspect(key), undefined)
    yield* probe.accept(probe.claim("a", { fingerprint: "print" }))
    const claimed = yield* backend.inspect(key)
    has("the claim", claimed, { key, state: "inFlight", holder: "holder", fingerprint: "print", outcome: undefined })
    lasts(claimed, hour)
    yield* probe.accept(probe.confirm("a", { fingerprint: "print", outcome: "1", retention: 2 * hour }))
    const processed = yield* backend.inspect(key)
    has("the record", processed, { key, state: "processed", holder: undefined, fingerprint: "print", outcome: "1" })
    lasts(processed, 2 * hour)
  },

  *"a key that is kept for ever has no expiry"(probe) {
    yield* probe.accept(probe.claim("a"), probe.confirm("a", { retention: Infinity }))
    has("the record", yield* probe.backend.inspect(probe.key), { state: "processed", expiresAt: undefined })
  },

  *"inspect, list and forget do not see lapsed records"(probe) {
    const other = `${probe.prefix}other`
    yield* probe.accept(probe.claim("a", { ttl: brief }), probe.confirm("a", { key: other, retention: brief }))
    yield* lapse
    same("the listing", yield* probe.list(), [])
    for (const key of [probe.key, other]) {
      same("a lapsed record", yield* probe.backend.inspect(key), undefined)
      same("the answer of forget", yield* probe.backend.forget(key, false), "absent")
    }
  },

  *"list gives every record under a prefix, over as many pages as it takes"(probe) {
    const keys = Arr.makeBy(1100, (index) => `${probe.prefix}in:${index}`).sort()
    yield* probe.send([probe.claim("a"), ...keys.map((key) => probe.confirm("a", { key, outcome: key }))])
    const listed = yield* probe.list(`${probe.prefix}in:`)
    same(
      "the listing",
      listed.map(({ key, outcome, state }) => [key, state, outcome]),
      keys.map((key) => [key, "processed", key])
    )
  },

  *"a prefix is plain text, not a pattern"(probe) {
    const starts = ["a", "A", "%", "_", "*", "?", "[a]", "\\", ".", "😀"].map((start) => probe.prefix + start)
    yield* probe.send(starts.map((start) => probe.claim("a", { key: `${start}😀` })))
    for (const start of starts) {
      const keys = (yield* probe.list(start)).map(({ key }) => key)
      same("the listing", keys, [`${start}😀`])
    }
  },

  *"forget deletes a processed key, and a live claim only by force"(probe) {
    const { backend, key } = probe
    same("forgetting an unknown key", yield* backend.forget(key, true), "absent")
    yield* probe.accept(probe.claim("a"))
    same("forgetting a claim", yield* backend.forget(key, false), "inFlight")
    yield* probe.expect(probe.claim("b"), "Held")
    same("forgetting a claim by force", yield* backend.forget(key, true), "forgotten")
    yield* probe.accept(probe.claim("b"), probe.confirm("b"))
    same("forgetting a processed key", yield* backend.forget(key, false), "forgotten")
    yield* probe.accept(probe.claim("c"))
  }
}
