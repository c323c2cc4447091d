import type { Phase, Work } from "./contestant.js"
import type { StartStore, Store } from "./stores.js"

/**
 * - `ours`: compared with the fastest `peer`, unless a comparison names someone else.
 * - `floor`: the bare commands or SQL, with no library.
 * - `reference`: shown, and left out of the ratio.
 */
export type Role = "ours" | "peer" | "floor" | "reference"

export interface Entry {
  readonly name: string
  readonly role: Role
  /** A file under contestants/, without its extension. */
  readonly module: string
  /** Where this contestant's work or store differs from the scenario's. */
  readonly work?: Partial<Work>
  readonly store?: StartStore
}

export interface Comparison {
  /** An entry's name. */
  readonly of: string
  /** An entry's name. The default is the best peer. */
  readonly against?: string
  /** By row: the least ratio of rates, or the greatest ratio of bytes. */
  readonly targets?: Readonly<Record<string, number>>
}

export interface Scenario {
  /** What the filter matches. It begins with `target/` or `wide/`. */
  readonly id: string
  readonly title: string
  readonly store: StartStore
  readonly work: Work
  readonly entries: ReadonlyArray<Entry>
  /** The default sets each of our entries against the best peer, with no target. */
  readonly comparisons?: ReadonlyArray<Comparison>
  /** The default is both. */
  readonly phases?: ReadonlyArray<Phase>
  /** Multiplies the length of a phase, for work that needs longer to reach its pace. */
  readonly stretch?: number
  /** Measures stored bytes instead of speed: by row, the size of a store after `keys` first runs. */
  readonly weigh?: { readonly keys: number; readonly bytes: (store: Store) => Promise<Record<string, number>> }
  /** Runs after the warm-up. A scenario that has it keeps its stores' contents between rounds. */
  readonly fill?: (store: Store, entry: Entry, quick: boolean) => Promise<unknown>
}
