import { join } from "node:path"
import ts from "typescript"
import { entries, failOn, read, root } from "./shell.js"

/** Everything that a user can import says what it is. */
export const checkHoverDocs = (): object => {
  const { options } = ts.convertCompilerOptionsFromJson(JSON.parse(read("tsconfig.json")).compilerOptions, root)
  const program = ts.createProgram(
    entries().map(([, file]) => join(root, file)),
    options
  )
  const checker = program.getTypeChecker()

  const exportsOf = (module: ts.Symbol, path: string): Array<readonly [string, ts.Symbol]> =>
    checker.getExportsOfModule(module).flatMap((exported) => {
      const symbol = exported.flags & ts.SymbolFlags.Alias ? checker.getAliasedSymbol(exported) : exported
      const name = `${path} ${exported.name}`
      if (symbol.flags & ts.SymbolFlags.ValueModule) return exportsOf(symbol, name)
      return symbol.getJsDocTags().some((tag) => tag.name === "internal") ? [] : [[name, symbol] as const]
    })

  const all = entries().flatMap(([name, file]) =>
    exportsOf(checker.getSymbolAtLocation(program.getSourceFile(join(root, file))!)!, name)
  )
  failOn(
    all
      .filter(([, symbol]) => symbol.getDocumentationComment(checker).length === 0)
      .map(([name]) => `${name} has no hover doc`)
  )
  return { exports: all.length }
}
