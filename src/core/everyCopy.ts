/** Makes `instanceof` hold for this class's instances from any installed copy of this package. */
export const sameInEveryCopy = (name: string, type: { readonly prototype: object }): void => {
  const mark = Symbol.for(`effect-idempotency/${name}`)
  Object.defineProperty(type.prototype, mark, { value: true })
  Object.defineProperty(type, Symbol.hasInstance, {
    value(this: typeof type, value: unknown): boolean {
      return this === type ? mark in Object(value) : Function.prototype[Symbol.hasInstance].call(this, value)
    }
  })
}
