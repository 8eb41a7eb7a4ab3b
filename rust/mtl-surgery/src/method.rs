//! The enumeration of surgery methods, with their names and properties.

use std::{fmt, str::FromStr};

use crate::Error;

/// An algorithm that combines task gradients into one update.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Hash)]
pub enum Method {
    /// Merges gradients pairwise, and removes the component along which a pair conflicts.
    Jgda,
    /// Sums the gradients without surgery.
    Sum,
    /// Projects each gradient onto the normal plane of every gradient that it conflicts with.
    PcGrad,
    /// Rotates each gradient until its pairwise cosines reach their moving averages.
    GradVac,
    /// Learns weights that equalise the tasks' training rates.
    GradNorm,
    /// Takes the minimum-norm convex combination.
    Mgda,
    /// Projects each gradient onto the dual cone of all gradients, and averages the projections.
    UpGrad,
    /// Maximises the smallest decrease of any loss within a ball around the mean gradient.
    CaGrad,
    /// Takes the direction with equal cosines to all gradients, scaled to their summed projections.
    ConFig,
    /// Takes the direction with equal cosines to all gradients, with weights that sum to one.
    ImtlG,
    /// Averages the gradients after transforming them to be orthogonal and of equal norm.
    Aligned,
    /// Projects the mean gradient onto the dual cone of all gradients.
    DualProj,
    /// Takes the direction that maximises the product of the tasks' utilities.
    Nash,
    /// Sums the gradients of the log losses, each rescaled to the largest norm.
    DbMtl,
    /// Learns weights under which all losses decrease by the same factor.
    Famo,
    /// Learns each task's noise variance, and weights the task by its inverse.
    Uncertainty,
}

impl Method {
    /// All methods.
    pub const ALL: [Self; 16] = [
        Self::Jgda,
        Self::Sum,
        Self::PcGrad,
        Self::GradVac,
        Self::GradNorm,
        Self::Mgda,
        Self::UpGrad,
        Self::CaGrad,
        Self::ConFig,
        Self::ImtlG,
        Self::Aligned,
        Self::DualProj,
        Self::Nash,
        Self::DbMtl,
        Self::Famo,
        Self::Uncertainty,
    ];

    /// Returns the name that selects this method in the Python API and on the command line.
    pub const fn name(self) -> &'static str {
        match self {
            Self::Jgda => "jgda",
            Self::Sum => "sum",
            Self::PcGrad => "pcgrad",
            Self::GradVac => "gradvac",
            Self::GradNorm => "gradnorm",
            Self::Mgda => "mgda",
            Self::UpGrad => "upgrad",
            Self::CaGrad => "cagrad",
            Self::ConFig => "config",
            Self::ImtlG => "imtl-g",
            Self::Aligned => "aligned",
            Self::DualProj => "dualproj",
            Self::Nash => "nash",
            Self::DbMtl => "db-mtl",
            Self::Famo => "famo",
            Self::Uncertainty => "uncertainty",
        }
    }

    /// Returns whether the update has the scale of the gradients' sum rather than their mean.
    ///
    /// The default task weight is 1 if so, and 1/T otherwise.
    pub const fn has_sum_scale(self) -> bool {
        matches!(
            self,
            Self::Sum
                | Self::PcGrad
                | Self::GradVac
                | Self::GradNorm
                | Self::ConFig
                | Self::Nash
                | Self::DbMtl
                | Self::Uncertainty
        )
    }

    /// Returns whether the weights depend on the gradients other than through which are zero.
    ///
    /// If they do not, one backward pass of the weighted losses computes the update.
    pub const fn compares_gradients(self) -> bool {
        !matches!(self, Self::Famo | Self::Uncertainty)
    }

    pub(crate) fn join_names() -> String {
        Self::ALL.map(Self::name).join(", ")
    }
}

impl fmt::Display for Method {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        formatter.pad(self.name())
    }
}

impl FromStr for Method {
    type Err = Error;

    fn from_str(name: &str) -> Result<Self, Error> {
        Self::ALL
            .into_iter()
            .find(|method| method.name() == name)
            .ok_or_else(|| Error::UnknownMethod(name.to_owned()))
    }
}
