// What an adapter gives the protocol, and gets back. Only adapters know a server library.
import type * as Cause from "effect/Cause"
import type * as Effect from "effect/Effect"
import type * as Stream from "effect/Stream"
import type { Readable } from "node:stream"

/** Names are in lower case, and the values of a repeated header are joined. */
export type Headers = Readonly<Record<string, string>>

export type ByteStream = Stream.Stream<Uint8Array, unknown>

export interface PlainRequest {
  readonly method: string
  /** The whole path and the query, with or without the origin. */
  readonly url: string
  readonly headers: Headers
  /** Called at most once, and only for a request with a key. */
  readonly body: () => Buffer | Readable | ReadableStream<Uint8Array> | undefined
}

export interface PlainResponse {
  readonly status: number
  readonly statusText?: string | undefined
  readonly headers: Headers
  readonly body: Uint8Array | ByteStream | undefined
}

/** Whose request this is. */
export interface Caller {
  readonly principal: unknown
  /** Authentication has run already, so a replay cannot skip it. */
  readonly isAuthenticated: boolean
}

/** What tells a request from every other. The stored fingerprint is `prefix + fingerprint`. */
export interface Identity {
  readonly key: string
  readonly prefix: string
  readonly fingerprint: string
  readonly isAuthenticated: boolean
}

/** An Effect whose errors and services are the application's. */
export type AppEffect<A> = Effect.Effect<A, unknown, unknown>

/** One request, and the application behind it. An adapter may add fields to a response, to use for its first caller. */
export interface Exchange {
  readonly request: PlainRequest
  /** The server's own limit on a request's body. The smaller of this and the option applies. */
  readonly maxBodyBytes?: number | undefined
  readonly caller: () => AppEffect<Caller>
  /** Gets the request's body once the protocol has read it, so that the application can read it again. */
  readonly keepBody?: (body: Buffer) => void
  /** Runs the application. A failure releases the key and passes on, unless `respond` has a response for it. */
  readonly run: () => AppEffect<PlainResponse>
  /** The response that a failure stands for. It fails if there is none. */
  readonly respond?: (cause: Cause.Cause<unknown>) => AppEffect<PlainResponse>
  /** Makes the last changes to a response of `run` or `respond`, before it is stored. */
  finish?(this: void, response: PlainResponse): AppEffect<PlainResponse>
}
