import * as Effect from "effect/Effect"
import { dual } from "effect/Function"
import { namespaceOf } from "../guard/Namespace.js"
import type { Failure, Key, Policy, Requirements, TransactionChoice } from "../guard/Options.js"
import { type AnyGuarded, type AnyHandler, type AnyOptions, guardMessages } from "./guardMessages.js"
import type { Guarded, Identity, KeyUnless, Lookup, MessageGuard } from "./MessageOptions.js"

export type { Guarded }

const guardEvent = (handler: AnyHandler, options: AnyOptions & { readonly name: string | null }): AnyGuarded =>
  guardMessages(namespaceOf("event", options.name), handler, { ...options, source: null })

/**
 * Guards one handler of an event by the event's `id`. Ids must be unique across producers: where they are unique only
 * within a `source`, use the queue tier.
 *
 * @example
 * const onPlaced = EventTier.withIdempotency(sendReceipt, { name: "email" })
 */
export const withIdempotency: MessageGuard<"event"> = dual(2, guardEvent)

type Handlers = Readonly<Record<string, (event: never) => Effect.Effect<unknown, unknown, unknown>>>
type Shared<H extends Handlers> = [H[keyof H]] extends [(event: infer Event) => unknown] ? Event : never
type Run<H extends Handlers> = ReturnType<H[keyof H]>
type ReturnsVoid<H extends Handlers> = [Effect.Effect.Success<Run<H>>] extends [void]
  ? unknown
  : "Each handler must return void"

/** Several handlers of one event, each behind its own guard. */
export interface Dispatcher<Event, E, R, Name, Found = Event> {
  (event: Event): Effect.Effect<void, E, R>
  /** The stored key of one handler's run, for `Storage.inspect` and `Storage.forget`. */
  readonly keyOf: (event: Found, name: Name) => string | undefined
}

type DispatchOptions<Event, P, T extends TransactionChoice, K extends Key> = Omit<
  Policy<never, never, T>,
  "success" | "failure"
> &
  Identity<Event, P, K>

/**
 * Runs handlers in series, each under its own name, and stops at the first failure. A retry runs only those that have
 * not succeeded. The names are part of the stored keys: renaming one runs it again for redelivered events.
 *
 * @example
 * const onPlaced = EventTier.dispatch({ email: sendReceipt, ledger: book })
 */
export const dispatch = <H extends Handlers, P = never, T extends TransactionChoice = never, K extends Key = never>(
  handlers: H & ReturnsVoid<H>,
  ...[options]: unknown extends KeyUnless<Shared<H>, "id">
    ? [options?: DispatchOptions<Shared<H>, P, T, K>]
    : [options: DispatchOptions<Shared<H>, P, T, K> & { readonly key: object }]
): Dispatcher<
  Shared<H>,
  Effect.Effect.Error<Run<H>> | Failure<never, never, P>,
  Effect.Effect.Context<Run<H>> | Requirements<T>,
  keyof H,
  Lookup<Shared<H>, K>
> => {
  const guarded = new Map<keyof H, AnyGuarded>(
    Object.entries(handlers as Handlers).map(([name, handler]) => [
      name,
      guardEvent(handler as AnyHandler, { ...(options as AnyOptions), name })
    ])
  )
  const inOrder = [...guarded.values()]
  const all = (event: unknown): Effect.Effect<void, unknown, unknown> =>
    Effect.forEach(inOrder, (handler) => handler(event), { discard: true })
  return Object.assign(all as () => Effect.Effect<never>, {
    keyOf: (event: unknown, name: keyof H) => guarded.get(name)?.keyOf(event)
  })
}
