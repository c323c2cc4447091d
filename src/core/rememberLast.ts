// Below this, a copy for each caller costs less than the comparison and the reference.
const largeText = 1 << 16

/**
 * Converts text, and reuses the work when one large text comes again and again, as a result does in a burst of
 * duplicates. Each of them gets `share` of one converted value, which is kept only until the next garbage collection.
 */
export const rememberLast = <A>(convert: (text: string) => A, share: (value: A) => A): ((text: string) => A) => {
  let last: WeakRef<{ readonly text: string; converted?: A }> | undefined
  return (text) => {
    if (text.length < largeText) return convert(text)
    const known = last?.deref()
    if (known?.text === text) return share((known.converted ??= convert(text)))
    last = new WeakRef({ text })
    return convert(text)
  }
}
