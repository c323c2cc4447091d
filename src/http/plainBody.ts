import * as HttpBody from "@effect/platform/HttpBody"
import * as HttpServerResponse from "@effect/platform/HttpServerResponse"
import * as Effect from "effect/Effect"
import * as Exit from "effect/Exit"
import { constVoid, identity } from "effect/Function"
import * as Option from "effect/Option"
import * as Predicate from "effect/Predicate"
import type * as Scope from "effect/Scope"
import * as Stream from "effect/Stream"
import { PassThrough, pipeline, type Readable } from "node:stream"

type ServerResponse = HttpServerResponse.HttpServerResponse

/** The same response with a body that can be looked into: empty, bytes (which may be raw), or a Stream. */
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

export const withStream = (
  response: ServerResponse,
  stream: Stream.Stream<Uint8Array, unknown>,
  contentType: string | undefined = response.headers["content-type"]
): ServerResponse => HttpServerResponse.setBody(response, HttpBody.stream(stream, contentType ?? ""))

const withWebBody = (response: ServerResponse, { body, headers }: Response): ServerResponse => {
  if (body === null) return HttpServerResponse.setBody(response, HttpBody.empty)
  const given = response.body._tag === "FormData" ? undefined : response.headers["content-type"]
  const stream = Stream.fromReadableStream(() => body, identity)
  return withStream(response, stream, given ?? headers.get("content-type") ?? undefined)
}

// Piped at once: a file that fails to open while nothing listens would end the process.
const fromReadable = (source: Readable): Effect.Effect<Stream.Stream<Uint8Array, unknown>, never, Scope.Scope> => {
  const piped = pipeline(source, new PassThrough(), constVoid)
  const chunks: AsyncIterator<Uint8Array> = piped[Symbol.asyncIterator]()
  const next = Effect.flatMap(Effect.tryPromise({ try: () => chunks.next(), catch: Option.some }), (result) =>
    result.done ? Effect.fail(Option.none()) : Effect.succeed(result.value)
  )
  return Effect.as(
    Effect.addFinalizer(() => Effect.sync(() => piped.destroy())),
    Stream.repeatEffectOption(next)
  )
}
