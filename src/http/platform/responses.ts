import * as HttpBody from "@effect/platform/HttpBody"
import * as HttpServerResponse from "@effect/platform/HttpServerResponse"
import * as Effect from "effect/Effect"
import * as Exit from "effect/Exit"
import { constVoid, identity } from "effect/Function"
import * as Predicate from "effect/Predicate"
import type * as Scope from "effect/Scope"
import * as Stream from "effect/Stream"
import { PassThrough, pipeline, type Readable } from "node:stream"
import type { ByteStream, PlainResponse } from "../Exchange.js"

type ServerResponse = HttpServerResponse.HttpServerResponse

/** The application's own response, which also has the cookies for its first caller. */
export interface OwnResponse extends PlainResponse {
  readonly original: ServerResponse
}

/** Copies nothing. Any body but bytes or a Stream is left out, so call `withPlainBody` first where it matters. */
export const toPlain = (original: ServerResponse): Effect.Effect<OwnResponse> => {
  const { body, headers, status, statusText } = original
  const bytes = "body" in body && body.body instanceof Uint8Array ? body.body : undefined
  return Exit.succeed({ status, statusText, headers, body: body._tag === "Stream" ? body.stream : bytes, original })
}

export const fromPlain = (response: PlainResponse & Partial<OwnResponse>): ServerResponse => {
  const { body, headers, original, status, statusText } = response
  // A response that the protocol made has bytes or no body. Of the application's own, it may replace only a stream.
  const hasNewStream = original?.body._tag === "Stream" && original.body.stream !== body
  if (original !== undefined) return hasNewStream ? withStream(original, body as ByteStream) : original
  if (!(body instanceof Uint8Array)) return HttpServerResponse.empty({ status, statusText, headers })
  // `uint8Array` would make a type up.
  return "content-type" in headers
    ? HttpServerResponse.uint8Array(body, { status, statusText, headers })
    : HttpServerResponse.raw(body, { status, statusText, headers, contentLength: body.length })
}

/** The same response with no body, bytes or a Stream. A raw web Response also brings its own status and headers. */
export const withPlainBody = (response: ServerResponse): Effect.Effect<ServerResponse, never, Scope.Scope> => {
  const { body } = response
  if (body._tag === "FormData") return Exit.succeed(withWebBody(response, new Response(body.formData)))
  if (body._tag !== "Raw" || body.body instanceof Uint8Array) return Exit.succeed(response)
  const raw = body.body
  if (typeof raw === "string") return Exit.succeed(HttpServerResponse.setBody(response, HttpBody.raw(Buffer.from(raw))))
  if (Predicate.hasProperty(raw, "pipe")) {
    return Effect.map(fromReadable(raw as Readable), (stream) => withStream(response, stream))
  }
  if (raw instanceof Response) {
    const inner = HttpServerResponse.setHeaders(HttpServerResponse.fromWeb(raw), response.headers)
    return Exit.succeed(HttpServerResponse.mergeCookies(inner, response.cookies))
  }
  return Exit.succeed(withWebBody(response, new Response(raw as ConstructorParameters<typeof Response>[0])))
}

// An empty type keeps the platform from making one up.
const withStream = (response: ServerResponse, stream: ByteStream): ServerResponse =>
  HttpServerResponse.setBody(response, HttpBody.stream(stream, response.headers["content-type"] ?? ""))

const withWebBody = (response: ServerResponse, { body, headers }: Response): ServerResponse => {
  if (body === null) return HttpServerResponse.setBody(response, HttpBody.empty)
  const given = response.body._tag === "FormData" ? undefined : response.headers["content-type"]
  const stream = Stream.fromReadableStream(() => body, identity)
  return HttpServerResponse.setBody(response, HttpBody.stream(stream, given ?? headers.get("content-type") ?? ""))
}

// Piped at once: a file that fails to open while nothing listens would end the process.
const fromReadable = (source: Readable): Effect.Effect<ByteStream, never, Scope.Scope> => {
  const piped = pipeline(source, new PassThrough(), constVoid)
  const chunks: AsyncIterator<Uint8Array> = piped[Symbol.asyncIterator]()
  // The iterator's `return` is left out, as it would wait for a chunk that may never come. Closing the Scope ends it.
  const stream = Stream.fromAsyncIterable({ [Symbol.asyncIterator]: () => ({ next: () => chunks.next() }) }, identity)
  const destroyLater = Effect.addFinalizer(() => Effect.sync(() => piped.destroy()))
  return Effect.as(destroyLater, stream)
}
