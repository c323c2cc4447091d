import { expect, it } from "@effect/vitest"
import { Effect, Either, FastCheck, Redacted, Schema } from "effect"
import { withOutcome } from "effect-idempotency"
import * as PostgresStorage from "effect-idempotency/postgres"
import { inject } from "vitest"
import { postgresWorker } from "../support/postgres.js"
import { awkwardText, forAll, samples, textOf } from "../support/properties.js"
import { live } from "../support/scenario.js"
import { unique } from "../support/storages.js"

const texts = samples(FastCheck.tuple(awkwardText, awkwardText), 150)

// A batch sends parameters and reads lines. The guard's own transaction writes its values into the statement.
for (const conforming of ["on", "off"]) {
  live(`any key and result come back by either route, with standard_conforming_strings ${conforming}`, function* () {
    const url = Redacted.make(`${inject("postgresUrl")}?options=-c%20standard_conforming_strings%3D${conforming}`)
    const a = yield* postgresWorker({ table: unique(), holder: `|'"\\{},NULL` }, { url })
    const routes = [undefined, PostgresStorage.transaction]
    const deliver = (round: number) =>
      Effect.forEach(
        texts,
        ([key, result], index) => {
          const transaction = routes[(index + round) % 2]
          const options = { name: null, key: `${index} ${key}`, fingerprint: key, success: Schema.String, transaction }
          return withOutcome(Effect.succeed(result), options)
        },
        { concurrency: 16 }
      )
    for (const round of [0, 1, 2]) {
      expect(yield* a.run(deliver(round))).toEqual(texts.map(([, value]) => ({ value, replayed: round > 0 })))
    }
  })
}

it("a table name is refused, or can neither leave its quotes nor be cut short", () => {
  const seen = new Set<string>()
  forAll(
    textOf(
      ["a", "É", "_", "-", ".", ".", '"', "'", "$$", "\\", " ", "\n", "\0", ";", "表".repeat(15), "x".repeat(40)],
      4
    ),
    (table) => {
      const sql = Either.try(() => PostgresStorage.migrationSql({ table }))
      seen.add(sql._tag)
      if (Either.isLeft(sql)) return expect((sql.left as Error).message).toContain("table must be")
      expect(table).not.toMatch(/["'$\\\s;]|^\.|\.$|\..*\./)
      expect(table).not.toContain("\0")
      for (const [, name] of sql.right.matchAll(/"([^"]*)"/g)) expect(Buffer.byteLength(name!)).toBeLessThanOrEqual(63)
    },
    3000
  )
  expect(seen.size).toBe(2)
})
