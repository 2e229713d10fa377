//! The ptpipe stages.
