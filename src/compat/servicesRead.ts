// Effect cannot say which services an Effect reads, or who provided them. So this looks into the Map of a Context.
import { HttpServerRequest } from "@effect/platform/HttpServerRequest"
import * as Context from "effect/Context"
import * as Effect from "effect/Effect"

/** Runs an Effect. It came `fromMiddleware` if it read a service that was added for this request, and not the request. */
export const traceServices = <A, E, B>(
  effect: Effect.Effect<A, E, unknown>,
  context: Context.Context<never>,
  toResult: (value: A, fromMiddleware: boolean) => B
): Effect.Effect<B, E, unknown> => {
  if (Context.isTag(effect)) return Effect.map(effect, (a) => toResult(a, isFromMiddleware([effect.key], context)))
  // Effect would keep the old Context if the new one were equal to it, so this one has an extra entry.
  const services = new WatchedServices(context.unsafeMap).set("effect-idempotency/watched", true)
  const watched = Effect.mapInputContext(effect, () => Context.unsafeMake<unknown>(services))
  return Effect.map(watched, (a) => toResult(a, isFromMiddleware(services.read, context)))
}

/** A Context's services, which notes the ones that are read. */
class WatchedServices extends Map<string, unknown> {
  readonly read = new Set<string>()

  override get(key: string): unknown {
    this.read.add(key)
    return super.get(key)
  }

  // Reads from a copy of the Context go unseen, and one of them might be of the request.
  override [Symbol.iterator](): MapIterator<[string, unknown]> {
    this.read.add(HttpServerRequest.key)
    return super[Symbol.iterator]()
  }
}

const isFromMiddleware = (read: Iterable<string>, context: Context.Context<never>): boolean => {
  const services = [...read].filter((key) => !key.startsWith("effect/"))
  // The platform's are the request, its path parameters and its query.
  if (services.length === 0 || services.some((key) => key.startsWith("@effect/platform/Http"))) return false
  // A Context keeps the order in which services were added: the application's, the request, and then middleware's.
  const keys = [...context.unsafeMap.keys()]
  return services.some((key) => keys.indexOf(key) > keys.indexOf(HttpServerRequest.key))
}
