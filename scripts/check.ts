// Every check that needs no server. `npm run check -- types docs` runs only those named.
import { checkDocs } from "./check/docs.js"
import { checkHoverDocs } from "./check/hoverDocs.js"
import { checkImports } from "./check/imports.js"
import { checkPackage } from "./check/package.js"
import { root, sh } from "./check/shell.js"

const checks: Record<string, () => unknown> = {
  lint: () => sh(root, "npx", "oxlint", "--deny-warnings"),
  format: () => sh(root, "npx", "oxfmt", "--check"),
  types: () => {
    sh(root, "npx", "tsc")
    sh(root, "npm", "ci", "--prefix", "bench", "--ignore-scripts", "--prefer-offline")
    sh(root, "npx", "tsc", "-p", "bench", "--noEmit")
  },
  imports: checkImports,
  hover: checkHoverDocs,
  docs: checkDocs,
  package: checkPackage
}

const chosen = process.argv.length > 2 ? process.argv.slice(2) : Object.keys(checks)
for (const name of chosen) {
  const started = performance.now()
  try {
    const check = checks[name]
    if (check === undefined) throw new Error(`There is no such check. Choose from: ${Object.keys(checks).join(", ")}`)
    const summary = await check()
    const seconds = Math.round((performance.now() - started) / 1000)
    console.log(`ok      ${name} (${seconds} s)${typeof summary === "object" ? ` ${JSON.stringify(summary)}` : ""}`)
  } catch (error) {
    console.log(`FAILED  ${name}\n${(error as Error).message}`)
    process.exitCode = 1
  }
}
