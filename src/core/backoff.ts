/** The shortest and the longest pause, in milliseconds. */
export interface Pauses {
  readonly min: number
  readonly max: number
}

/** The pause before the next try. It starts at `min`, and doubles with each earlier failure. */
export const backoff = ({ max, min }: Pauses, earlierFailures: number): number =>
  Math.min(min * 2 ** earlierFailures, max)

/** The pause before asking again. The longer something has lasted, the less likely it is to end in the next moment. */
export const pollPause = ({ max, min }: Pauses, waited: number): number => Math.min(Math.max(waited / 2, min), max)
