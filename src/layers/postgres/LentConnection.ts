import type { Connection } from "@effect/sql/SqlConnection"
import { SqlError } from "@effect/sql/SqlError"
import * as Effect from "effect/Effect"
import * as Stream from "effect/Stream"

/** The handler's view of the connection. A fiber that outlives the transaction must not write into the next one. */
export class LentConnection implements Connection {
  ended = false
  readonly #connection: Connection

  constructor(connection: Connection) {
    this.#connection = connection
  }

  execute(...args: Parameters<Connection["execute"]>): ReturnType<Connection["execute"]> {
    return this.#whileOpen(() => this.#connection.execute(...args))
  }

  executeRaw(...args: Parameters<Connection["executeRaw"]>): ReturnType<Connection["executeRaw"]> {
    return this.#whileOpen(() => this.#connection.executeRaw(...args))
  }

  executeValues(...args: Parameters<Connection["executeValues"]>): ReturnType<Connection["executeValues"]> {
    return this.#whileOpen(() => this.#connection.executeValues(...args))
  }

  executeUnprepared(...args: Parameters<Connection["executeUnprepared"]>): ReturnType<Connection["executeUnprepared"]> {
    return this.#whileOpen(() => this.#connection.executeUnprepared(...args))
  }

  executeStream(...args: Parameters<Connection["executeStream"]>): ReturnType<Connection["executeStream"]> {
    return Stream.unwrap(this.#whileOpen(() => Effect.succeed(this.#connection.executeStream(...args))))
  }

  #whileOpen<A>(statement: () => Effect.Effect<A, SqlError>): Effect.Effect<A, SqlError> {
    return Effect.suspend(() =>
      this.ended
        ? Effect.fail(new SqlError({ message: "The guard's transaction has ended", cause: undefined }))
        : statement()
    )
  }
}
