import type { Event } from "./Log.js"

/** The life of one owner's claim, as the store saw it. */
export interface SeenClaim {
  readonly key: string
  readonly owner: string
  readonly ttl: number
  /** When the store first accepted it. */
  readonly made: Event
  /** Each time at which it ran out, neither renewed nor settled. The last may lie after the end of the run. */
  readonly lapses: Array<number>
  /** The store's first acceptance of its confirm. */
  confirmed: Event | undefined
  /** Its last release, if no renewal has landed since. */
  released: Event | undefined
}

/** Works out the claims from the store's replies alone, by owner. */
export const claimsIn = (events: ReadonlyArray<Event>): Map<string, SeenClaim> => {
  const claims = new Map<string, SeenClaim>()
  for (const event of events) {
    if (event._tag !== "Applied" || event.reply._tag !== "Accepted") continue
    const { at, operation } = event
    const { key, owner } = operation
    if (operation._tag === "Claim" && !claims.has(owner)) {
      const { ttl } = operation
      claims.set(owner, { key, owner, ttl, made: event, lapses: [], confirmed: undefined, released: undefined })
    }
    const claim = claims.get(owner)
    if (claim === undefined) continue
    // The lapse that was to come is called off.
    if ((claim.lapses.at(-1) ?? 0) > at) claim.lapses.pop()
    if (operation._tag === "Claim") {
      claim.lapses.push(at + operation.ttl)
      claim.released = undefined
    } else if (operation._tag === "Confirm") claim.confirmed ??= event
    else claim.released = event
  }
  return claims
}
