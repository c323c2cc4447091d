import { FastCheck } from "effect"

const seed = Number(process.env.SEED ?? 1)

/** Checks a property on the same inputs every time. `SEED` picks others, and `RUNS` more. */
export const forAll = <A>(inputs: FastCheck.Arbitrary<A>, holds: (input: A) => void, runs = 500) =>
  FastCheck.assert(
    FastCheck.property(inputs, (input) => void holds(input)),
    { seed, numRuns: Number(process.env.RUNS ?? runs) }
  )

/** Text that is joined from the given pieces, so that it often comes close to a format. */
export const textOf = (pieces: ReadonlyArray<string>, maxLength = 8) =>
  FastCheck.array(FastCheck.constantFrom(...pieces), { maxLength }).map((chosen) => chosen.join(""))

/** Text that every store must keep, thick with the separators and quotes of their formats. */
export const awkwardText = FastCheck.oneof(
  textOf([
    "|",
    "'",
    '"',
    "\\",
    "{",
    "}",
    ",",
    "NULL",
    "$1",
    "$&",
    "$$",
    " ",
    "\n",
    "1",
    "c",
    "p",
    "é",
    "😀",
    "--",
    ";"
  ]),
  FastCheck.string({ unit: "binary" }).map((text) => text.replaceAll("\0", ""))
)

/** An owner token or a fingerprint. */
export const token = FastCheck.stringMatching(/^[\w-]{1,22}$/)

/** The same inputs every time, for a test that sends them to a server together. */
export const samples = <A>(inputs: FastCheck.Arbitrary<A>, count: number) =>
  FastCheck.sample(inputs, { seed, numRuns: count })
