import type { InvalidKey } from "../core/Errors.js"
import { encodePart, escapePart, fitKey } from "../core/key.js"
import type { Metrics } from "../core/Lease.js"
import { problemWith } from "../core/text.js"
import { makeMetrics } from "./metrics.js"

/** Who derived a key. */
export type Tier = "effect" | "queue" | "event" | "command" | "http" | "inbox"

/** The keys and metrics of one tier and name. Two different identities never give one key. */
export class Namespace {
  readonly name: string
  readonly #prefix: string
  readonly #prefixForPair: string

  constructor(
    readonly tier: Tier,
    name: string | null,
    readonly metrics: Metrics
  ) {
    this.name = name ?? ""
    this.#prefixForPair = `idempotency:${tier}:${escapePart(this.name)}:`
    this.#prefix = name === null ? `idempotency:${tier}:` : this.#prefixForPair
  }

  /** `idempotency:<tier>:[<name>:]<key>`; none for a keyless call. */
  key(key: unknown): string | undefined | InvalidKey {
    if (key === undefined || key === null) return undefined
    const part = encodePart(key, "key")
    return typeof part === "string" ? fitKey(this.#prefix + part) : part
  }

  /** `idempotency:<tier>:<name>:<source>:<key>`, or as `key` without a source. */
  keyFrom(source: unknown, key: unknown): string | undefined | InvalidKey {
    if (key === undefined || key === null || source === undefined || source === null || source === "") {
      return this.key(key)
    }
    return this.#pair(encodePart(source, "source"), encodePart(key, "key"))
  }

  /** `idempotency:<tier>:<name>:<key>:<principal>`. The principal must be there, even for a keyless call. */
  keyFor(principal: unknown, key: unknown): string | undefined | InvalidKey {
    const caller = encodePart(principal, "principal")
    if (key === undefined || key === null) return typeof caller === "string" ? undefined : caller
    return this.#pair(encodePart(key, "key"), caller)
  }

  #pair(first: string | InvalidKey, second: string | InvalidKey): string | InvalidKey {
    if (typeof first !== "string") return first
    return typeof second === "string" ? fitKey(`${this.#prefixForPair}${first}:${second}`) : second
  }
}

// Names are meant to be constants. Should they be built from data, neither this cache nor the metrics may grow with it.
const maxNames = 1000
const namespaces: Partial<Record<Tier, Map<string | null, Namespace>>> = {}
const overflow: Partial<Record<Tier, Metrics>> = {}

/** The namespace of a name, or throws an error about the option that gave it. */
export const namespaceOf = (tier: Tier, name: string | null, option: string = "name"): Namespace => {
  const known = (namespaces[tier] ??= new Map())
  const found = known.get(name)
  if (found !== undefined) return found
  const problem = name === null ? undefined : problemWith(name)
  if (problem !== undefined) {
    throw new TypeError(
      `${option} ${problem}. Name the operation, so that two operations on one key each run, or pass null`
    )
  }
  if (known.size >= maxNames) return new Namespace(tier, name, (overflow[tier] ??= makeMetrics(tier, "(other)")))
  const namespace = new Namespace(tier, name, makeMetrics(tier, name ?? ""))
  known.set(name, namespace)
  return namespace
}
