import { HttpRouter, HttpServerRequest, HttpServerResponse } from "@effect/platform"
import { SqlClient } from "@effect/sql"
import { Clock, Effect, Option, type Redacted, Schema } from "effect"
import * as Inbox from "effect-idempotency/inbox"
import { isSigned } from "./signature.js"

const TopUp = Schema.Struct({ id: Schema.String, account: Schema.String, cents: Schema.Int })
const decode = Schema.decode(Schema.parseJson(TopUp))

export const createTable = Effect.flatMap(
  SqlClient.SqlClient,
  (sql) => sql`CREATE TABLE credits (account text NOT NULL, cents integer NOT NULL)`
)

// Senders retry for days, so the default retention, for ever, is the right one.
const credit = Inbox.withIdempotency(
  ({ account, cents }: typeof TopUp.Type) =>
    Effect.flatMap(SqlClient.SqlClient, (sql) => Effect.asVoid(sql`INSERT INTO credits VALUES (${account}, ${cents})`)),
  { name: "top-ups" }
)

const answer = (status: number) => HttpServerResponse.empty({ status })

const receive = (secret: Redacted.Redacted) =>
  Effect.gen(function* () {
    const request = yield* HttpServerRequest.HttpServerRequest
    const body = Buffer.from(yield* request.arrayBuffer)
    // The signature comes first: a forged event must not use up the id of a real one.
    if (!isSigned(secret, body, request.headers, (yield* Clock.currentTimeMillis) / 1000)) return answer(401)
    yield* credit(yield* decode(body.toString()))
    // A duplicate gets this too, but only once the first run has committed.
    return answer(204)
  }).pipe(
    // Any other failure is a 500, which also makes the sender retry.
    Effect.catchTags({
      ParseError: () => answer(400),
      InvalidKey: () => answer(400),
      InFlight: () => answer(503),
      StorageError: () => answer(503)
    }),
    HttpServerRequest.withMaxBodySize(Option.some(1 << 20))
  )

export const receiver = (secret: Redacted.Redacted) => HttpRouter.post(HttpRouter.empty, "/webhook", receive(secret))
