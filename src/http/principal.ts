import { HttpServerRequest } from "@effect/platform/HttpServerRequest"
import * as Context from "effect/Context"
import * as Effect from "effect/Effect"
import * as Exit from "effect/Exit"
import type { Settings } from "./Options.js"

/** Whose request this is. */
export interface Caller {
  readonly principal: unknown
  /** Authentication has run already, so a replay cannot skip it. */
  readonly authenticated: boolean
}

/** Asks the `principal` option. The caller is authenticated if it read a service of this request, and not the request. */
export const callerOf = (
  { authenticatedOutside, principal }: Settings,
  request: HttpServerRequest,
  context: Context.Context<never>
): Effect.Effect<Caller, unknown, unknown> => {
  const identify = (named: unknown, read: Iterable<string> = []): Caller => ({
    principal: named,
    authenticated: authenticatedOutside || showsAuthentication(read, context)
  })
  // Before functions, because a Context.Tag is also a class.
  if (Context.isTag(principal)) return Effect.map(principal, (named) => identify(named, [principal.key]))
  if (Effect.isEffect(principal)) {
    // Effect would keep the old Context if the new one were equal to it, so this one has an extra entry.
    const services = new WatchedServices(context.unsafeMap).set("effect-idempotency/watched", true)
    const watched = Effect.mapInputContext(principal, (_context: Context.Context<never>) =>
      Context.unsafeMake<unknown>(services)
    )
    return Effect.map(watched, (named) => identify(named, services.read))
  }
  const named = principal?.(request)
  return Effect.isEffect(named) ? Effect.map(named, (name) => identify(name)) : Exit.succeed(identify(named))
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

const showsAuthentication = (read: Iterable<string>, context: Context.Context<never>): boolean => {
  const services = [...read].filter((key) => !key.startsWith("effect/"))
  // The platform's are the request, its path parameters and its query.
  if (services.length === 0 || services.some((key) => key.startsWith("@effect/platform/Http"))) return false
  // A Context keeps the order in which services were added: the application's, the request, and then middleware's.
  const keys = [...context.unsafeMap.keys()]
  return services.some((key) => keys.indexOf(key) > keys.indexOf(HttpServerRequest.key))
}
