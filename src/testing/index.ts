export { type ContractTest, storageContract } from "./contract/index.js"
