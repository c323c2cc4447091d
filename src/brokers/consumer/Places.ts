/** The places for a consumer's handlers, which are given out in the order that they were asked for. */
export interface Places {
  /** Calls `start` once it has `count` places. */
  readonly take: (count: number, start: () => void) => void
  readonly release: (count: number) => void
}

/** Effect's Semaphore lets a newcomer pass those that wait, and a fiber that keeps order costs up to half more CPU. */
export const makePlaces = (free: number): Places => {
  const line: Array<{ readonly count: number; readonly start: () => void }> = []
  let isAdmitting = false
  const admit = (): void => {
    // A `start` may release its places before it returns. The running loop then goes on, and the stack stays flat.
    if (isAdmitting) return
    isAdmitting = true
    while (line[0] !== undefined && line[0].count <= free) {
      free -= line[0].count
      line.shift()!.start()
    }
    isAdmitting = false
  }
  return {
    take: (count, start) => (line.push({ count, start }), admit()),
    release: (count) => ((free += count), admit())
  }
}
